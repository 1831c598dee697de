# Limits for all of Open WebUI's users together; open-webui.yaml has the commands.
apiVersion: v1
kind: Secret
metadata:
  name: open-webui
  labels: {corral.dev/secret: api-key}
stringData:
  serviceAccount: apps/open-webui
  maxConcurrent: "16"
  tokensPerMinute: "200000"
