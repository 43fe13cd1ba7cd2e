# Workers for a leased map, beside a release of the chart that is named "shardwright". First:
#   shardwright map create jobs --shards 16 --mode leased
#   kubectl create secret generic jobs-token --from-literal token=…    # role = "worker", maps = ["jobs"]
# Build your image from Shardwright's, and put your program in place of the command after "--".
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: jobs
spec:
  replicas: 2
  serviceName: jobs
  podManagementPolicy: Parallel
  selector:
    matchLabels: { app.kubernetes.io/name: jobs }
  template:
    metadata:
      labels: { app.kubernetes.io/name: jobs }
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      # Longer than --stop-timeout, so that a worker has time to hand its shards off.
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: worker
          image: shardwright:0.3.0
          command: [shardwright]
          args: [worker, --map, jobs, --, sh, -c, 'echo "running shard $SHARDWRIGHT_SHARD"; exec sleep infinity']
          env:
            # A pod of a StatefulSet keeps its name, so it is the same group after a restart.
            - name: SHARDWRIGHT_GROUP
              valueFrom: { fieldRef: { fieldPath: metadata.name } }
            - { name: SHARDWRIGHT_ENDPOINTS, value: "shardwright-controller:7400" }
            - { name: SHARDWRIGHT_TOKEN_FILE, value: /etc/jobs/token }
            - { name: SHARDWRIGHT_WORKER_LISTEN, value: "0.0.0.0:7402" }
            # It outlives a crash of the container, and not the pod.
            - { name: SHARDWRIGHT_STATE_DIR, value: /var/lib/jobs }
          readinessProbe:
            httpGet: { path: /readyz, port: 7402 }
          volumeMounts:
            - { name: token, mountPath: /etc/jobs, readOnly: true }
            - { name: state, mountPath: /var/lib/jobs }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
      volumes:
        - name: token
          secret: { secretName: jobs-token, defaultMode: 0440 }
        - name: state
          emptyDir: {}
