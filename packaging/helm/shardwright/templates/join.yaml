{{- $groups := list }}
{{- range .Values.store.groups }}
{{- if dig "join" $.Values.store.join . }}{{ $groups = append $groups .name }}{{ end }}
{{- end }}
{{- if $groups }}
# Joining a group that has joined already changes nothing. The job fails, and is run again, until a group has started
# and created the map.
apiVersion: batch/v1
kind: Job
metadata: {{- include "shardwright.metadata" (dict "root" . "component" "join") | nindent 2 }}
  annotations:
    helm.sh/hook: post-install,post-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 10
  template:
    metadata:
      labels: {{- include "shardwright.selector" (dict "root" . "component" "join") | nindent 8 }}
    spec:
      restartPolicy: OnFailure
      {{- include "shardwright.pod" . | nindent 6 }}
      containers:
        - name: join
          command: [shardwright]
          args: {{ concat (list "join") $groups (list "--map" .Values.store.map "--timeout" "2m") | toJson }}
          env: {{- include "shardwright.clientEnv" . | nindent 12 }}
          {{- include "shardwright.container" . | nindent 10 }}
{{- end }}
