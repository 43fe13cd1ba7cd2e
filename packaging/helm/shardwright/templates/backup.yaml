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
  jobTemplate:
    spec:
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
              command: [sh, -ec]
              # Older backups go only once the new one is whole.
              args:
                - |
                  cd /var/backups/shardwright
                  shardwright backup "{{ .Release.Name }}-$(date -u +%Y%m%dT%H%M%SZ).backup" --timeout 2m
                  {{- if .Values.store.groups }} --store={{ .Values.store.map }}{{ end }}
                  {{- range .Values.store.standalone }} --store={{ .name }}{{ end }}
                  ls -r {{ .Release.Name }}-????????T??????Z.backup | tail -n +{{ add1 .Values.backup.keep }} | xargs -r rm
              env: {{- include "shardwright.clientEnv" . | nindent 16 }}
              {{- include "shardwright.container" . | nindent 14 }}
                - { name: backups, mountPath: /var/backups/shardwright }
{{- end }}
