{{- if not .Values.auth.existingSecret }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "shardwright.authSecret" .)).data | default dict }}
apiVersion: v1
kind: Secret
metadata: {{- include "shardwright.metadata" (dict "root" . "component" "auth") | nindent 2 }}
  # The volumes outlive the release, and so does this.
  annotations: { helm.sh/resource-policy: keep }
data:
  {{- range list "token" "password" "cluster-secret" }}
  {{ . }}: {{ get $kept . | default (randAlphaNum 40 | b64enc) | quote }}
  {{- end }}
{{- end }}
{{- if and .Values.auth.tokens (not .Values.auth.existingTokensSecret) }}
---
apiVersion: v1
kind: Secret
metadata: {{- include "shardwright.metadata" (dict "root" . "component" "tokens") | nindent 2 }}
data:
  tokens.toml: {{ b64enc .Values.auth.tokens | quote }}
{{- end }}
