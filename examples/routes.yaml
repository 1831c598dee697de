# Clients ask for `chat` or `gpt-4o-mini`, and get whichever model is named here.
# A model needs no route to be served under its own name.
apiVersion: corral.dev/v1alpha1
kind: ModelRoute
metadata:
  name: chat
spec:
  aliases: [gpt-4o-mini]
  backends:
    - model: smol
---
apiVersion: corral.dev/v1alpha1
kind: ModelRoute
metadata:
  name: embed
spec:
  backends:
    - model: minilm
