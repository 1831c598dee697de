image:
  # No image is published: build one and name it here.
  repository: localhost/corral
  # Empty means the chart's appVersion. Pass a tag of digits alone with `--set-string`.
  tag: ""
  # Also that of sidecars, Valkey and Ollama.
  pullPolicy: IfNotPresent
# For the chart's own Pods, such as `[{name: registry}]`.
imagePullSecrets: []

ollama:
  # Runs [Ollama servers](install.md#ollama-in-the-cluster) and adds them to the pool.
  enabled: false
  image:
    # It needs `ollama`, `sh`, and GNU `sed`, `grep` and coreutils.
    repository: docker.io/ollama/ollama
    # Its version. For AMD GPUs, add `-rocm`.
    tag: "0.24.0"
  # Pulled to every server. Each is a name, or an [object](models.md#declared-models) such as
  # `{name: llama3.2, warm: true}`.
  models: []
  # GPUs for each server. With 0 it runs on any node, on the CPU.
  gpus: 0
  # What the cluster calls them, such as `amd.com/gpu`. With `gpus`, the Pods tolerate a taint of this name.
  gpuResource: nvidia.com/gpu
  # As in a Pod's spec. On k3s, NVIDIA GPUs need `nvidia`.
  runtimeClassName: ""
  # How many requests for one model a server runs at once. Each takes memory for its context.
  parallel: 2
  scale:
    # The fewest servers. 0 needs `models`.
    min: 1
    # The most servers. Null means `min`, and at least 1.
    max: null
    # A server that was not needed for this long is stopped.
    downAfter: 10m
  storage:
    # Of each server's volume, which holds its models.
    size: 50Gi
    # Empty means the cluster's default.
    storageClass: ""
    # Uses the node's disk in place of a claim, so each new Pod pulls its models again.
    emptyDir: false
    # Refuses to start if the cluster has [nothing to bind the first claim to](install.md#volumes).
    check: true
  # Refuses to start if the cluster's CRDs are too old for these servers. It needs the right to read CRDs.
  checkCRDs: true
  # A stopping server has this long to finish its requests.
  graceSeconds: 900
  # Unless `podSecurityContext` names a user. Set it to null where the cluster assigns users, as OpenShift does.
  runAsUser: 10001
  # Requests and limits of each server. On a CPU, ask for the memory that the models take.
  resources:
    requests: {cpu: 500m, memory: 4Gi}
  # More environment variables, such as `OLLAMA_KEEP_ALIVE` or `HTTPS_PROXY`. They win over the chart's.
  extraEnv: []
  # More volumes, as in a Pod's `volumes`.
  extraVolumes: []
  # Where the container mounts them.
  extraVolumeMounts: []
  # Annotations on the servers' Pods.
  podAnnotations: {}
  # More labels on them. The chart's own cannot be changed.
  podLabels: {}
  # As in a Pod's spec.
  nodeSelector: {}
  # As in a Pod's spec.
  tolerations: []
  # As in a Pod's spec.
  affinity: {}
  # As in a Pod's spec.
  priorityClassName: ""
  # One without a `labelSelector` gets that of these Pods.
  topologySpreadConstraints:
    - {topologyKey: kubernetes.io/hostname, maxSkew: 1, whenUnsatisfiable: ScheduleAnyway}

# Your own workloads that the operator may [scale](autoscaling.md), such as `[{kind: StatefulSet, name: ollama}]`.
# The kind may also be `Deployment`. Add `namespace` for one in `serviceNamespaces`.
scaleTargets: []

service:
  # Of the Service `corral`, with ports 11434 and 2330: ClusterIP, NodePort or LoadBalancer.
  type: ClusterIP
  # `PreferDualStack` gives it an address of each family on a dual-stack cluster. Empty means one address.
  ipFamilyPolicy: ""
  # Annotations on that Service.
  annotations: {}

tls:
  # A Secret with `tls.crt` and `tls.key`, which puts the client port on TLS. Empty means plain HTTP.
  secretName: ""
  # The Secret has the issuer in `ca.crt`. `false` is for one without: callers then trust the system's roots.
  privateCA: true
  # The name that the chart's Pods and sidecars expect in the certificate. Empty means `corral.<namespace>.svc`.
  serverName: ""

ingress:
  # Makes an Ingress to the Service.
  enabled: false
  # Empty means the cluster's default.
  className: ""
  # At least one name, such as `llm.example.com`. The gateways accept them as `gateway.allowHosts`.
  hosts: []
  # A Secret with the certificate for those names. Without TLS, keys cross the network in the clear.
  tlsSecretName: ""
  # Added to, and winning over, the chart's annotations for ingress-nginx.
  annotations: {}

httpRoute:
  # Makes a Gateway API HTTPRoute to the Service, with no request timeout.
  enabled: false
  # At least one Gateway, such as `[{name: public, namespace: edge}]`.
  parentRefs: []
  # The gateways accept these names as `gateway.allowHosts`. Empty means those of the Gateway's listeners.
  hosts: []
  # With `tls`, a ConfigMap with the `ca.crt` to trust, for a Gateway that cannot read it from the Secret.
  caConfigMap: ""
  # Annotations on the HTTPRoute.
  annotations: {}

networkPolicy:
  # Keeps the gateways' admin port, 2331, to the operator and `monitoring`, Valkey to the gateways, and the
  # chart's Ollama to the gateways and the operator.
  enabled: true
  # NetworkPolicy peers that may scrape the gateways.
  monitoring:
    - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}
  # Peers that may reach the client port, besides the chart's Pods and sidecars. Empty means all.
  clients: []

metrics:
  # Puts `prometheus.io/*` annotations on the Pods: port 2331 on gateways, 2332 on the operator.
  scrapeAnnotations: true
  podMonitor:
    # Makes a PodMonitor for the Prometheus Operator, in place of the annotations.
    enabled: false
    # Labels by which your Prometheus selects PodMonitors.
    labels: {}
  prometheusRule:
    # Makes a PrometheusRule with the [alerts](alerts.md) for this pool.
    enabled: false
    # Labels by which your Prometheus selects rules.
    labels: {}
  dashboard:
    # Makes a ConfigMap with the Grafana dashboard.
    enabled: false
    # Labels by which Grafana's sidecar finds it.
    labels: {grafana_dashboard: "1"}

podDisruptionBudget:
  # Lets a node drain take one gateway at a time, one of the chart's Ollama servers, and one operator of two.
  enabled: true

# Makes the [ClusterRoles](install.md#rights) of `crds/roles.yaml`, for a cluster where that file is not applied.
aggregatedRoles: false

# Other namespaces whose Services an OllamaEndpoint may name. Each must exist, and gets a read-only Role.
serviceNamespaces: []

sidecar:
  # Namespaces whose Pods may have the sidecar, and whose ServiceAccounts may call the pool.
  # Empty means no webhook and no cluster-wide right.
  namespaces: []
  # Added to those Pods, such as `[{name: registry}]`. The Secrets must exist in the Pod's namespace.
  imagePullSecrets: []
  # Requests and limits of each sidecar. Empty means requests of 10m and 64Mi, and limits of 500m and 512Mi.
  # Anything else replaces all four, so `{limits: {}}` sets none.
  resources: {}

gateway:
  # Not used with `autoscaling`.
  replicas: 2
  autoscaling:
    # Makes a HorizontalPodAutoscaler for the gateways. It adds no Ollama servers.
    enabled: false
    # The fewest gateways.
    minReplicas: 2
    # The most gateways.
    maxReplicas: 6
    # The CPU use to aim at, in percent of the request.
    cpuPercent: 400
  # Browser apps that may call the gateway, such as `https://chat.example.com`. A `*` in the host stands for any text.
  allowOrigins: []
  # Names under which a reverse proxy passes requests on, such as `llm.example.com`.
  allowHosts: []
  # Lets admin keys delete models. One `ollama rm` then removes the model from every server.
  allowDelete: false
  # For models with no route, cuts a prompt that cannot fit, in place of refusing it. A route has its own `truncate`.
  truncate: false
  # What `/api/version` says, such as "0.24.0". Empty means the lowest version in the pool.
  ollamaVersion: ""
  # The model of a chat that names none, if no route is the default. Empty means a chat model of the pool.
  defaultModel: ""
  # The largest request body, in MiB, also after decompression.
  maxBodyMiB: 100
  # Prints [a line for each request](logs.md).
  requestLog: true
  shutdown:
    # A stopping gateway takes requests for this long, while the cluster takes it out of the Service.
    delaySeconds: 5
    # Queued and open requests then have this long to finish. The Pod's grace period is both plus 15 seconds.
    graceSeconds: 900
  # Requests and limits of each gateway.
  resources:
    requests: {cpu: 100m, memory: 128Mi}
  # More environment variables, as in a container's `env`.
  extraEnv: []
  # More volumes, as in a Pod's `volumes`.
  extraVolumes: []
  # Where the container mounts them.
  extraVolumeMounts: []
  # More annotations on the gateways' Pods.
  podAnnotations: {}
  # More labels on them. The chart's own cannot be changed.
  podLabels: {}
  # As in a Pod's spec.
  nodeSelector: {}
  # As in a Pod's spec.
  tolerations: []
  # As in a Pod's spec.
  affinity: {}
  # As in a Pod's spec.
  priorityClassName: ""
  # One without a `labelSelector` gets that of these Pods.
  topologySpreadConstraints:
    - {topologyKey: kubernetes.io/hostname, maxSkew: 1, whenUnsatisfiable: ScheduleAnyway}

sessions:
  # One more gateway, with the `gateway` values, keeps the chats of `/v1/chat` on a volume.
  # `false` leaves out the chat routes and, unless `usage.enabled` is set, that gateway and its volume.
  enabled: true
  # Deletes chats unused for this long, such as `720h` or `30d`. Empty means never.
  ttl: ""
  storage:
    # It can grow later if the class allows it.
    size: 1Gi
    # Empty means the cluster's default.
    storageClass: ""
    # Refuses a first install if the cluster has [nothing to bind the claim to](install.md#volumes).
    check: true
  database:
    secretRef:
      # A Secret with a `postgresql://` URL. Every gateway then uses that database, and no volume is needed.
      name: ""
      # The entry that holds the URL.
      key: url

usage:
  # Keeps the [ledger](install.md#usage) that budgets need, where `sessions.storage` or `sessions.database` says.
  # Null follows `sessions.enabled`.
  enabled: null
  # Where days and months begin, such as `Europe/Berlin`. Empty means UTC.
  timezone: ""

valkey:
  # Gateways [share slots and quotas](scaling.md) there. With `false`, each fills every slot and grants every quota.
  enabled: true
  external:
    secretRef:
      # A Secret with the `valkey://` or `valkeys://` URL of your own Valkey. The chart then runs none.
      name: ""
      # The entry that holds the URL.
      key: url
  image:
    # It needs `sh` and `valkey-server`.
    repository: docker.io/valkey/valkey
    # Its version.
    tag: "9.1.0"
  # Unless `podSecurityContext` names a user. Set it to null where the cluster assigns users, as OpenShift does.
  runAsUser: 999
  # Requests and limits of Valkey.
  resources:
    requests: {cpu: 20m, memory: 32Mi}
  # Annotations on its Pod.
  podAnnotations: {}
  # More labels on it. The chart's own cannot be changed.
  podLabels: {}
  # As in a Pod's spec.
  nodeSelector: {}
  # As in a Pod's spec.
  tolerations: []
  # As in a Pod's spec.
  affinity: {}
  # As in a Pod's spec.
  priorityClassName: ""

operator:
  # Requests and limits of each operator.
  resources:
    requests: {cpu: 50m, memory: 160Mi}
  # More environment variables, as in a container's `env`.
  extraEnv: []
  # More volumes, as in a Pod's `volumes`.
  extraVolumes: []
  # Where the container mounts them.
  extraVolumeMounts: []
  # More annotations on the operator's Pods.
  podAnnotations: {}
  # More labels on them. The chart's own cannot be changed.
  podLabels: {}
  # As in a Pod's spec.
  nodeSelector: {}
  # As in a Pod's spec.
  tolerations: []
  # As in a Pod's spec.
  affinity: {}
  # As in a Pod's spec.
  priorityClassName: ""
  # One without a `labelSelector` gets that of these Pods.
  topologySpreadConstraints:
    - {topologyKey: kubernetes.io/hostname, maxSkew: 1, whenUnsatisfiable: ScheduleAnyway}

# For the chart's own Pods. Any non-root `runAsUser` works, but stored chats are readable only by the user that
# wrote them. Set `fsGroup` to null where the cluster assigns groups, as OpenShift does.
podSecurityContext:
  runAsNonRoot: true
  # Makes the chats' volume writable.
  fsGroup: 10001
  # Otherwise each mount would open the database file to the group.
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
# For their containers. With `podSecurityContext`, it meets the `restricted` Pod Security level.
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
