# Limits for all of Open WebUI's users together; open-webui.yaml has the commands.
apiVersion: v1
kind: Secret
metadata:
  name: open-webui
  labels: {corral.dev/secret: api-key}
stringData:
  serviceAccount: apps/open-webui
  # An upload sends a request for each chunk, all at once. Those past this number wait their turn.
  maxConcurrent: "16"
  # About 800 kB of English. A larger upload gets 429 if the servers embed it faster than this refills.
  tokensPerMinute: "200000"
