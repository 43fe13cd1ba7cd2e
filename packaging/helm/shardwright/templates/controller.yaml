{{- if .Values.controller.enabled }}
{{- $port := dict "name" "node" "number" 7400 }}
{{- include "shardwright.cluster" (dict "root" . "component" "controller" "values" .Values.controller "args" (list "controller") "port" 7400 "clientPort" $port) }}
{{- else if or .Values.store.groups (ne (len .Values.store.standalone) 1) }}
{{- fail "with no controller, set store.groups to [] and list one store under store.standalone" }}
{{- end }}
