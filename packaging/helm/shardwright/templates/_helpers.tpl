{{/* The start of every object's name. It is short, because a StatefulSet's name may have only 52 characters. */}}
{{- define "shardwright.name" -}}
{{- if gt (len .Release.Name) 29 }}{{ fail "the release's name may have up to 29 characters" }}{{ end -}}
{{ .Release.Name }}
{{- end }}

{{- define "shardwright.selector" -}}
app.kubernetes.io/name: shardwright
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
app.kubernetes.io/component: {{ .component }}
{{- end }}

{{/* The metadata of the object that is named after .component, and .suffix if there is one. */}}
{{- define "shardwright.metadata" -}}
name: {{ include "shardwright.name" .root }}-{{ .component }}{{ .suffix }}
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- include "shardwright.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .root.Release.Service }}
{{- end }}

{{/* The domain that has a name for each pod of .component. */}}
{{- define "shardwright.domain" -}}
{{ include "shardwright.name" .root }}-{{ .component }}-pods.{{ .root.Release.Namespace }}.svc.{{ .root.Values.clusterDomain }}
{{- end }}

{{/* The addresses of .replicas pods at .port, with commas between. With .numbered, each has its node's id before it. */}}
{{- define "shardwright.addresses" -}}
{{- range $ordinal := until (int .replicas) -}}
{{ if $ordinal }},{{ end }}{{ if $.numbered }}{{ add1 $ordinal }}={{ end -}}
{{ include "shardwright.name" $.root }}-{{ $.component }}-{{ $ordinal }}.{{ include "shardwright.domain" $ }}:{{ $.port }}
{{- end -}}
{{- end }}

{{- define "shardwright.authSecret" -}}
{{ .Values.auth.existingSecret | default (printf "%s-auth" (include "shardwright.name" .)) }}
{{- end }}

{{/* Empty if there is no tokens file. */}}
{{- define "shardwright.tokensSecret" -}}
{{- if .Values.auth.existingTokensSecret }}{{ .Values.auth.existingTokensSecret }}
{{- else if .Values.auth.tokens }}{{ include "shardwright.name" . }}-tokens
{{- end }}
{{- end }}

{{/* What every pod has. The list of volumes comes last, so that more can follow. */}}
{{- define "shardwright.pod" -}}
enableServiceLinks: false
automountServiceAccountToken: false
{{- with .Values.image.pullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: { type: RuntimeDefault }
volumes:
  - name: auth
    secret: { secretName: {{ include "shardwright.authSecret" . | quote }}, defaultMode: 0440 }
  {{- with .Values.tls.existingSecret }}
  - name: tls
    secret: { secretName: {{ quote . }}, defaultMode: 0440 }
  {{- end }}
{{- end }}

{{/* What every container has. The list of mounts comes last, so that more can follow. */}}
{{- define "shardwright.container" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion | toString) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }
volumeMounts:
  - { name: auth, mountPath: /etc/shardwright/auth, readOnly: true }
  {{- if .Values.tls.existingSecret }}
  - { name: tls, mountPath: /etc/shardwright/tls, readOnly: true }
  {{- end }}
{{- end }}

{{/* The settings that make a container an administrator of the controller, or of the one store if there is none. */}}
{{- define "shardwright.clientEnv" -}}
{{- $cluster := dict "root" . "component" "controller" "replicas" .Values.controller.replicas "port" 7400 }}
{{- if not .Values.controller.enabled }}
{{- range .Values.store.standalone }}
{{- $cluster = dict "root" $ "component" (printf "redis-%s" .name) "replicas" (.replicas | default $.Values.store.replicas) "port" 7401 }}
{{- end }}
{{- end -}}
- name: SHARDWRIGHT_ENDPOINTS
  value: {{ include "shardwright.addresses" $cluster | quote }}
- { name: SHARDWRIGHT_TOKEN_FILE, value: /etc/shardwright/auth/token }
{{- if .Values.tls.existingSecret }}
- { name: SHARDWRIGHT_TLS_CA, value: /etc/shardwright/tls/ca.crt }
{{- end }}
{{- end }}
