{{- $port := dict "name" "redis" "number" 6379 }}
{{- range $group := .Values.store.groups }}
{{- $values := mergeOverwrite (deepCopy $.Values.store) $group }}
{{- $args := list "store" "--map" $.Values.store.map "--group" $group.name "--redis" "0.0.0.0:6379" "--password-file" "/etc/shardwright/auth/password" }}
{{- include "shardwright.cluster" (dict "root" $ "component" (printf "store-%s" $group.name) "values" $values "args" $args "port" 7401 "clientPort" $port) }}
{{- end }}
