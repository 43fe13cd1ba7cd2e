{{- $port := dict "name" "node" "number" 7400 }}
{{- include "shardwright.cluster" (dict "root" . "component" "controller" "values" .Values.controller "args" (list "controller") "port" 7400 "clientPort" $port) }}
