# Ollama hosts outside the cluster. Start each with OLLAMA_HOST=0.0.0.0, and open its port only to the
# cluster's nodes: Ollama has no keys. The operator calls the hosts too, to pull the declared models.
#   kubectl -n llm apply -f examples/outside-hosts/
#   kubectl -n llm wait --for=condition=Ready modelroute/chat --timeout=1h
apiVersion: corral.dev/v1alpha1
kind: OllamaEndpoint
metadata:
  name: rack
spec:
  url: http://rack.example:11434
  parallel: 4  # optional: this host's OLLAMA_NUM_PARALLEL, which Corral would otherwise learn
  models:
    - {name: "qwen3:8b", warm: true}
---
apiVersion: corral.dev/v1alpha1
kind: OllamaEndpoint
metadata:
  name: desktop
spec:
  url: http://desktop.example:11434
  optional: true  # it sleeps at night, which raises no alert
  models:
    - name: qwen3:8b
---
apiVersion: corral.dev/v1alpha1
kind: ModelRoute
metadata:
  name: chat
spec:
  backends:
    - model: qwen3:8b
