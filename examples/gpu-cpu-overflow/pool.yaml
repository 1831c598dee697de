# `chat` runs on the GPU. While that is down, or the wait for it would pass 20 s, a smaller model answers
# from a CPU. The reply's X-Corral-Reason then says `failover` or `overflow`.
#   corral serve -f examples/gpu-cpu-overflow/
#   kubectl -n llm apply -f examples/gpu-cpu-overflow/   # or in a cluster
apiVersion: corral.dev/v1alpha1
kind: OllamaEndpoint
metadata:
  name: gpu
  labels: {tier: gpu}
spec:
  url: http://gpu.example:11434  # or service: {name: ollama-gpu}
  parallel: 2  # optional: the server's OLLAMA_NUM_PARALLEL, which Corral would otherwise learn
  models:
    - {name: "qwen3:14b", warm: true}
---
apiVersion: corral.dev/v1alpha1
kind: OllamaEndpoint
metadata:
  name: cpu
  labels: {tier: cpu}
spec:
  url: http://cpu.example:11434
  models:
    - {name: "qwen3:4b", warm: true}
---
apiVersion: corral.dev/v1alpha1
kind: ModelRoute
metadata:
  name: chat
spec:
  backends:
    - model: qwen3:14b
      endpointSelector: {matchLabels: {tier: gpu}}
    - model: qwen3:4b
      endpointSelector: {matchLabels: {tier: cpu}}
      priority: 1
  queue:
    overflowAfter: 20s
