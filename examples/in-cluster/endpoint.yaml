# For Ollama that runs in the pool's namespace, behind a Service named `ollama`.
# Each Pod of the Service is one server, with its own health and models.
apiVersion: corral.dev/v1alpha1
kind: OllamaEndpoint
metadata:
  name: ollama
spec:
  service:
    name: ollama
    port: 11434
  # Pulled to every Pod, new ones included. The ConfigMap in ollama.yaml lists them too.
  models:
    - name: llama3.2
