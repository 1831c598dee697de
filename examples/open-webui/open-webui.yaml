# Open WebUI in the namespace `apps`, on the pool in `llm`. The sidecar gives it the pool, so it holds no key.
#   kubectl create namespace apps
#   helm upgrade corral charts/corral -n llm --reset-then-reuse-values -f examples/open-webui/values.yaml --wait
#   kubectl -n llm apply -f examples/open-webui/limits.yaml
#   kubectl -n apps apply -f examples/open-webui/open-webui.yaml
#   kubectl -n apps port-forward deployment/open-webui 8080
# Whoever signs up first at http://localhost:8080 is its admin, so do that before you give it a Service.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: open-webui
automountServiceAccountToken: false
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: open-webui
spec:
  strategy: {type: Recreate}  # its volume takes one Pod
  selector:
    matchLabels: {app: open-webui}
  template:
    metadata:
      labels:
        app: open-webui
        corral.dev/inject: llm
    spec:
      serviceAccountName: open-webui
      containers:
        - name: open-webui
          image: openwebui/open-webui:latest  # name a release, for a lasting install
          env:
            - {name: OLLAMA_BASE_URL, value: "http://127.0.0.1:11434"}
            - {name: ENABLE_OPENAI_API, value: "false"}
            # Each request names its user, for limits.yaml and `corral usage --by user`.
            - {name: ENABLE_FORWARD_USER_INFO_HEADERS, value: "true"}
            # The pool embeds uploads and searches, so it must have this model.
            - {name: RAG_EMBEDDING_ENGINE, value: ollama}
            - {name: RAG_EMBEDDING_MODEL, value: nomic-embed-text}
          ports:
            - {name: http, containerPort: 8080}
          readinessProbe:
            httpGet: {path: /health, port: http}
          resources:
            requests: {cpu: 200m, memory: 1Gi}
          volumeMounts:
            - {name: data, mountPath: /app/backend/data}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: open-webui}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: open-webui
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 5Gi}
