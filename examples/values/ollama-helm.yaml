# ../in-cluster/ollama.yaml as values for the community chart, github.com/otwld/ollama-helm (1.77).
# That chart makes a Deployment with one volume, so a release is one server, which is away while it restarts.
# Its Pod is Ready before it has its models, and Corral holds their requests until it does.
# For more servers, install it again under another fullnameOverride, each with an OllamaEndpoint.
fullnameOverride: ollama
image:
  tag: 0.24.0
# Leave ollama.models empty, and declare the models in the OllamaEndpoint.
ollama:
  mountPath: /data
  gpu:
    enabled: false  # true for an NVIDIA GPU
    type: nvidia
    number: 1
persistentVolume:
  enabled: true
  size: 50Gi
extraEnv:
  - {name: HOME, value: /data}
  - {name: OLLAMA_MODELS, value: /data/models}
  - {name: OLLAMA_NUM_PARALLEL, value: "2"}
resources:
  requests: {cpu: "1", memory: 4Gi}
serviceAccount:
  automount: false
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
readinessProbe:
  initialDelaySeconds: 1
terminationGracePeriodSeconds: 900
lifecycle:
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
