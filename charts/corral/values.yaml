image:
  # No image is published: build one and name it here (docs/install.md).
  repository: localhost/corral
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The Service `corral`, which clients call on port 11434 or 2330.
service:
  # ClusterIP, NodePort or LoadBalancer.
  type: ClusterIP
  annotations: {}

metrics:
  # Puts prometheus.io/* annotations on the Pods.
  scrapeAnnotations: true

gateway:
  replicas: 2
  # Browser apps that may call the gateway, such as https://chat.example.com. A * in the host stands for any text.
  allowOrigins: []
  # Names under which a reverse proxy passes requests on, such as llm.example.com.
  allowHosts: []
  # Lets admin keys delete models. One `ollama rm` then removes the model from every server.
  allowDelete: false
  # What /api/version says, such as "0.24.0". Empty means the lowest version in the pool.
  ollamaVersion: ""
  # The largest request body, in MiB, also after decompression.
  maxBodyMiB: 100
  # A stopping gateway takes requests for this long, while the cluster takes it out of the Service.
  preStopSeconds: 5
  # Includes preStopSeconds. The rest is the most that an open stream can have to finish.
  terminationGracePeriodSeconds: 330
  resources:
    requests: {cpu: 100m, memory: 128Mi}
  extraEnv: []
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

operator:
  resources:
    requests: {cpu: 50m, memory: 160Mi}
  extraEnv: []
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# Both meet the `restricted` Pod Security level. The image runs as user 10001, or as any other.
podSecurityContext:
  runAsNonRoot: true
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
