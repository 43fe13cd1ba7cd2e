{{/*
One Raft cluster: the controller, or a store group. It takes .root, .component, .values, the container's .args, the
node's .port, and .clientPort, which is the name and number of the port that its Service offers.
*/}}
{{- define "shardwright.cluster" -}}
{{- $root := .root }}
{{- $name := printf "%s-%s" (include "shardwright.name" $root) .component }}
{{- $tokens := include "shardwright.tokensSecret" $root }}
{{- $scheme := ternary "HTTPS" "HTTP" (not (empty $root.Values.tls.existingSecret)) }}
---
# Names each pod from the moment that it exists, because the nodes must meet before any of them is ready.
apiVersion: v1
kind: Service
metadata: {{- include "shardwright.metadata" (dict "root" $root "component" .component "suffix" "-pods") | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "shardwright.selector" . | nindent 4 }}
  ports:
    - { name: node, port: {{ .port }} }
---
apiVersion: v1
kind: Service
metadata: {{- include "shardwright.metadata" . | nindent 2 }}
spec:
  selector: {{- include "shardwright.selector" . | nindent 4 }}
  ports:
    - { name: {{ .clientPort.name }}, port: {{ .clientPort.number }} }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "shardwright.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "shardwright.selector" . | nindent 6 }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "shardwright.metadata" . | nindent 2 }}
spec:
  replicas: {{ .values.replicas }}
  serviceName: {{ $name }}-pods
  # The pods must start together, because none is ready without a quorum. An update then replaces one at a time, but
  # does not look at the pods that it has yet to reach. So each pod itself waits while another is down: see
  # SHARDWRIGHT_QUORUM_WAIT.
  podManagementPolicy: Parallel
  updateStrategy: { type: RollingUpdate }
  minReadySeconds: 5
  selector:
    matchLabels: {{- include "shardwright.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "shardwright.selector" . | nindent 8 }}
      {{- with .values.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    spec:
      {{- include "shardwright.pod" $root | nindent 6 }}
        {{- with $tokens }}
        - name: tokens
          secret: { secretName: {{ quote . }}, defaultMode: 0440 }
        {{- end }}
      terminationGracePeriodSeconds: {{ add $root.Values.quorumWaitSeconds 30 }}
      nodeSelector: {{ toJson .values.nodeSelector }}
      tolerations: {{ toJson .values.tolerations }}
      topologySpreadConstraints:
        {{- range $key, $rule := dict "topology.kubernetes.io/zone" $root.Values.spread.zones "kubernetes.io/hostname" $root.Values.spread.hosts }}
        - topologyKey: {{ $key }}
          maxSkew: 1
          whenUnsatisfiable: {{ $rule }}
          labelSelector:
            matchLabels: {{- include "shardwright.selector" $ | nindent 14 }}
        {{- end }}
      containers:
        - name: shardwright
          command: [shardwright]
          args: {{ toJson .args }}
          {{- include "shardwright.container" $root | nindent 10 }}
            - { name: data, mountPath: /var/lib/shardwright }
            {{- if $tokens }}
            - { name: tokens, mountPath: /etc/shardwright/tokens, readOnly: true }
            {{- end }}
          env:
            {{- include "shardwright.clientEnv" $root | nindent 12 }}
            - name: SHARDWRIGHT_ID
              valueFrom: { fieldRef: { fieldPath: metadata.name } }
            - name: SHARDWRIGHT_BOOTSTRAP
              value: {{ include "shardwright.addresses" (dict "root" $root "component" .component "replicas" .values.replicas "port" .port "numbered" true) | quote }}
            - { name: SHARDWRIGHT_JOIN_IF_FORMED, value: "true" }
            - { name: SHARDWRIGHT_QUORUM_WAIT, value: "{{ int $root.Values.quorumWaitSeconds }}s" }
            - { name: SHARDWRIGHT_LISTEN, value: "0.0.0.0:{{ .port }}" }
            - { name: SHARDWRIGHT_DATA_DIR, value: /var/lib/shardwright }
            - { name: SHARDWRIGHT_CLUSTER_SECRET_FILE, value: /etc/shardwright/auth/cluster-secret }
            {{- if $tokens }}
            - { name: SHARDWRIGHT_TOKENS_FILE, value: /etc/shardwright/tokens/tokens.toml }
            {{- end }}
            {{- if $root.Values.tls.existingSecret }}
            - { name: SHARDWRIGHT_TLS_CERT, value: /etc/shardwright/tls/tls.crt }
            - { name: SHARDWRIGHT_TLS_KEY, value: /etc/shardwright/tls/tls.key }
            {{- end }}
            {{- range $variable, $value := .values.env }}
            - { name: {{ quote $variable }}, value: {{ quote $value }} }
            {{- end }}
          ports:
            - { name: node, containerPort: {{ .port }} }
            {{- if ne .clientPort.name "node" }}
            - { name: {{ .clientPort.name }}, containerPort: {{ .clientPort.number }} }
            {{- end }}
          resources: {{ toJson .values.resources }}
          # A node answers only once it has read its log.
          startupProbe:
            httpGet: { path: /healthz, port: node, scheme: {{ $scheme }} }
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 300
          readinessProbe:
            httpGet: { path: /readyz, port: node, scheme: {{ $scheme }} }
            periodSeconds: 2
            timeoutSeconds: 2
          # Losing its leader does not fail this, so a lost quorum restarts nobody.
          livenessProbe:
            httpGet: { path: /healthz, port: node, scheme: {{ $scheme }} }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 12
            terminationGracePeriodSeconds: 30
  volumeClaimTemplates:
    - metadata: { name: data }
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .values.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: { storage: {{ .values.storage }} }
{{- end }}
