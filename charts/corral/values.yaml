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
