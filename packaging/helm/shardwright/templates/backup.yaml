{{- if .Values.backup.enabled }}
{{- $backup := dict "root" . "component" "backup" }}
{{- if not .Values.backup.existingClaim }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {{- include "shardwright.metadata" $backup | nindent 2 }}
  annotations: { helm.sh/resource-policy: keep }
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.backup.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: { storage: {{ .Values.backup.storage }} }
{{- end }}
---
apiVersion: batch/v1
kind: CronJob
metadata: {{- include "shardwright.metadata" $backup | nindent 2 }}
spec:
  schedule: {{ quote .Values.backup.schedule }}
  concurrencyPolicy: Forbid
  # Without these two deadlines, a long outage or one job that hangs would end the backups for good.
  startingDeadlineSeconds: 3600
  jobTemplate:
    spec:
      activeDeadlineSeconds: {{ int .Values.backup.deadlineSeconds }}
      backoffLimit: 3
      template:
        metadata:
          labels: {{- include "shardwright.selector" $backup | nindent 12 }}
        spec:
          restartPolicy: OnFailure
          {{- include "shardwright.pod" . | nindent 10 }}
            - name: backups
              persistentVolumeClaim:
                claimName: {{ .Values.backup.existingClaim | default (printf "%s-backup" (include "shardwright.name" .)) | quote }}
          containers:
            - name: backup
              command: [shardwright]
              args:
                - backup
                - /var/backups/shardwright/{{ .Release.Name }}.backup
                - --keep={{ .Values.backup.keep }}
                - --timeout=2m
              env: {{- include "shardwright.clientEnv" . | nindent 16 }}
              {{- include "shardwright.container" . | nindent 14 }}
                - { name: backups, mountPath: /var/backups/shardwright }
{{- end }}
