# Build the image with packaging/Dockerfile, and push it where your cluster can pull it.
image:
  repository: shardwright
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

auth:
  # A Secret with the keys token, password and cluster-secret. If this is empty, the chart makes one with random values,
  # and keeps them across `helm upgrade`. Tools that only render the chart cannot keep them, so set this for those.
  existingSecret: ""
  # More tokens: the text of a tokens file, or a Secret that has one under the key tokens.toml.
  tokens: ""
  existingTokensSecret: ""

tls:
  # A Secret with the keys ca.crt, tls.crt and tls.key, as cert-manager writes them. It turns TLS on for every port.
  # The certificate needs both server and client use, and the names that the chart's notes list.
  existingSecret: ""

controller:
  # One standalone store, and no other, can do without. Choose at install: a store cannot gain or lose its controller.
  enabled: true
  replicas: 3
  storage: 4Gi
  storageClass: ""
  resources:
    requests: { cpu: 250m, memory: 512Mi }
  # More SHARDWRIGHT_* settings, by name.
  env: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []

store:
  map: kv
  # The groups of the sharded store. Each may also set any of the values below. Use [] for no sharded store.
  groups:
    - name: g1
  # Stores that each look like one plain Redis server, at the Service RELEASE-redis-NAME. Each has a map of that name,
  # and may also set any of the values below but `join`.
  standalone: []
  #  - name: jobs
  # Whether each install and upgrade joins the group with weight 1. Turn it off before you drain or reweigh the group.
  join: true
  replicas: 3
  storage: 16Gi
  storageClass: ""
  resources:
    requests: { cpu: 500m, memory: 1Gi }
  # Without a limit on memory, the default cache would follow the host's size and not the request. Raise the two together.
  env: { SHARDWRIGHT_CACHE: 128MiB }
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []

# What happens to a pod that cannot get a zone, or a host, apart from the other nodes of its cluster: ScheduleAnyway, or
# DoNotSchedule.
spread:
  zones: ScheduleAnyway
  hosts: ScheduleAnyway

# A pod that is told to stop goes on serving for up to this long while its cluster would have no quorum without it. So
# an upgrade waits for a node that is down.
quorumWaitSeconds: 86400

backup:
  enabled: true
  schedule: "17 3 * * *"
  # Fewer are kept while the volume has no room for the next.
  keep: 7
  # A backup that takes longer is given up.
  deadlineSeconds: 43200
  storage: 32Gi
  storageClass: ""
  existingClaim: ""

clusterDomain: cluster.local
