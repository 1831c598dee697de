# Ollama servers that can be restarted without cutting a stream. endpoint.yaml adds them to the pool.
# The chart's value `ollama.enabled` makes the same; this is for those who want their own manifests.
apiVersion: v1
kind: ConfigMap
metadata:
  name: ollama-models
data:
  # A new Pod is Ready once it has these. List the models of endpoint.yaml, one on each line.
  models: |
    llama3.2
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: ollama
spec:
  # With two or more, the others serve while one restarts.
  replicas: 1
  serviceName: ollama
  # Under the default policy, a Pod that waits for a model would keep others from being made or replaced.
  podManagementPolicy: Parallel
  # Time for the gateways to find a new Pod before the next one stops.
  minReadySeconds: 10
  selector:
    matchLabels: {app: ollama}
  template:
    metadata:
      labels: {app: ollama}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # The most that preStop can wait.
      terminationGracePeriodSeconds: 900
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      # For an NVIDIA GPU, uncomment these lines and the limit below.
      # runtimeClassName: nvidia  # only where the cluster has that class, as k3s does
      # tolerations:
      #   - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: ollama
          image: ollama/ollama:0.24.0
          command: [ollama, serve]
          env:
            - {name: HOME, value: /data}
            - {name: OLLAMA_MODELS, value: /data/models}
            # Corral reads this, and sends each Pod that many requests for a model at once.
            - {name: OLLAMA_NUM_PARALLEL, value: "2"}
          ports:
            - {name: http, containerPort: 11434}
          resources:
            requests: {cpu: "1", memory: 4Gi}
            # limits: {nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          # A startup probe ends once it passes, so a model that is declared later makes no running Pod unready.
          startupProbe:
            exec:
              command:
                - sh
                - -c
                - |
                  set -ef
                  stored=$(ollama list)
                  # Each name becomes the one that Ollama lists: `library/chat` is `chat:latest`.
                  wanted=$(sed -E 's/\s//g; /^$/d; s/:local$//I; /:[^/]*$/!s/$/:latest/
                    s,^registry\.ollama\.ai/,,I; s,^library/([^/]*)$,\1,I' "$1")
                  missing=$(printf %s "$wanted" | grep -vixF "$(printf %s "$stored" | cut -d ' ' -f 1)") || [ $? = 1 ]
                  [ -z "$missing" ] || { echo Waiting for Corral to pull $missing; exit 1; }
                - sh
                - /etc/corral/models
            periodSeconds: 1
            timeoutSeconds: 10
            # A restart would not help a pull, and the Pod serves its other models meanwhile.
            failureThreshold: 1000000000
          readinessProbe:
            httpGet: {path: /api/version, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          lifecycle:
            # Ollama cuts its streams on SIGTERM, and no API says whether it is busy. But `ollama stop`
            # unloads a model only once its requests have ended, so a server with none loaded is idle.
            # The five quiet seconds are for the gateways to learn that the Pod is terminating.
            preStop:
              exec:
                command:
                  - sh
                  - -c
                  - |
                    quiet=0
                    while [ $quiet -lt 5 ]; do
                      sleep 1
                      quiet=$((quiet + 1))
                      for model in $(ollama ps | tail -n +2 | cut -d ' ' -f 1); do
                        quiet=0
                        ollama stop "$model" >/dev/null 2>&1
                      done
                    done
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: declared, mountPath: /etc/corral, readOnly: true}
      volumes:
        - {name: declared, configMap: {name: ollama-models}}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 50Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: ollama
spec:
  clusterIP: None
  selector: {app: ollama}
  ports:
    - {name: http, port: 11434, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: ollama
spec:
  maxUnavailable: 1
  # Otherwise a Pod that waits for a model could block its node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app: ollama}
