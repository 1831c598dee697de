# Ollama servers that can be restarted without cutting a stream. endpoint.yaml adds them to the pool.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: ollama
spec:
  # With two or more, the others serve while one restarts.
  replicas: 1
  serviceName: ollama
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
          readinessProbe:
            httpGet: {path: /api/version, port: http}
            periodSeconds: 3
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
  selector:
    matchLabels: {app: ollama}
