# The Ollama on this machine, with no cluster. Corral pulls the model and keeps it loaded.
#   corral serve -f examples/one-machine/
#   OLLAMA_HOST=127.0.0.1:2330 ollama run chat
# The status page is at http://127.0.0.1:2331.
apiVersion: corral.dev/v1alpha1
kind: OllamaEndpoint
metadata:
  name: local
spec:
  url: http://127.0.0.1:11434
  models:
    - {name: llama3.2, warm: true}
---
apiVersion: corral.dev/v1alpha1
kind: ModelRoute
metadata:
  name: chat
spec:
  default: true  # for /v1/chat
  backends:
    - model: llama3.2
  # One context length for every client, so that none of them makes Ollama reload the model.
  options: {num_ctx: 8192}
