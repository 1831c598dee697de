# `chat` runs on your own server. While that is down, or the wait for it would pass 2 minutes, its prompts go
# to a remote OpenAI-style API. Copy this file out of the checkout, and put in the API's URL, model and token.
#   corral serve -f pool.yaml
#   kubectl -n llm apply -f pool.yaml   # or in a cluster
apiVersion: corral.dev/v1alpha1
kind: OllamaEndpoint
metadata:
  name: own
  labels: {site: own}
spec:
  url: http://gpu.example:11434
  models:
    - name: qwen3:8b
---
apiVersion: corral.dev/v1alpha1
kind: OllamaEndpoint
metadata:
  name: remote
  labels: {site: remote}
spec:
  url: https://api.example/v1
  protocol: OpenAI
  routesOnly: true  # or clients could ask for any of the API's models, at your cost
  auth:
    secretRef: {name: remote-token}
---
apiVersion: v1
kind: Secret
metadata:
  name: remote-token
  labels: {corral.dev/secret: upstream}
stringData:
  token: your-token
---
apiVersion: corral.dev/v1alpha1
kind: ModelRoute
metadata:
  name: chat
spec:
  backends:
    - model: qwen3:8b
      endpointSelector: {matchLabels: {site: own}}
    - model: gpt-4o-mini
      endpointSelector: {matchLabels: {site: remote}}
      priority: 1
  queue:
    overflowAfter: 2m
