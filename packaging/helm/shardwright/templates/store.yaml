{{- $port := dict "name" "redis" "number" 6379 }}
{{- $redis := list "--redis" "0.0.0.0:6379" "--password-file" "/etc/shardwright/auth/password" }}
{{- range $group := .Values.store.groups }}
{{- $values := mergeOverwrite (deepCopy $.Values.store) $group }}
{{- $args := concat (list "store" "--map" $.Values.store.map "--group" $group.name) $redis }}
{{- include "shardwright.cluster" (dict "root" $ "component" (printf "store-%s" $group.name) "values" $values "args" $args "port" 7401 "clientPort" $port) }}
{{- end }}
{{- range $store := .Values.store.standalone }}
{{- if and $.Values.store.groups (eq $store.name $.Values.store.map) }}
{{- fail (printf "the sharded store has the map %s; give the standalone store another name" $store.name) }}
{{- end }}
{{- $values := mergeOverwrite (deepCopy $.Values.store) $store }}
{{- $names := ternary (list "--map" $store.name "--group" $store.name) (list) $.Values.controller.enabled }}
{{- $args := concat (list "store" "--standalone") $names $redis }}
{{- include "shardwright.cluster" (dict "root" $ "component" (printf "redis-%s" $store.name) "values" $values "args" $args "port" 7401 "clientPort" $port) }}
{{- end }}
