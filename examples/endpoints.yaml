# Two Ollama servers. `scripts/demo` starts one at each of these addresses.
# In a cluster, give the addresses of your own hosts, or see in-cluster/ for Ollama in Pods.
apiVersion: corral.dev/v1alpha1
kind: OllamaEndpoint
metadata:
  name: left
spec:
  url: http://127.0.0.1:11501
---
apiVersion: corral.dev/v1alpha1
kind: OllamaEndpoint
metadata:
  name: right
spec:
  url: http://127.0.0.1:11502
