# Corral's chart on one small node, such as a home server: two Pods and no volume.
gateway:
  replicas: 1
  # A gateway holds the bodies of waiting requests in memory.
  maxBodyMiB: 20
  resources:
    requests: {cpu: 20m, memory: 96Mi}
operator:
  resources:
    requests: {cpu: 10m, memory: 128Mi}
# Remove this to have /v1/chat, which takes a third Pod and a volume.
sessions:
  enabled: false
# One gateway has nobody to share with. Remove this if you add replicas or /v1/chat.
valkey:
  enabled: false
