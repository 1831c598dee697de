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
  # The model of a chat that names none, if no route is the default. Empty means a chat model of the pool.
  defaultModel: ""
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

# The chats of /v1/chat. One more gateway, with the values above, keeps them on a volume.
sessions:
  # false leaves out the chat routes, that gateway and its volume.
  enabled: true
  # Deletes chats unused for this long, such as 720h or 30d. Empty means never.
  ttl: ""
  storage:
    size: 1Gi
    # Empty means the cluster's default.
    storageClass: ""
  database:
    # A Secret with a postgresql:// URL. Every gateway then uses that database, and no volume is needed.
    secretRef:
      name: ""
      key: url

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
  # Makes the chats' volume writable. Set it to null where the cluster assigns groups, as OpenShift does.
  fsGroup: 10001
  # Otherwise each mount would open the database file to the group.
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
