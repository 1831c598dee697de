# Budgets for each of Open WebUI's users; open-webui.yaml has the commands.
apiVersion: v1
kind: Secret
metadata:
  name: open-webui
  labels: {corral.dev/secret: api-key}
stringData:
  serviceAccount: apps/open-webui
  # Users take turns, so one's upload does not hold up the others. Only an admin can change a user's email
  # address, whereas anyone can change their own name.
  userHeader: X-OpenWebUI-User-Email
  # Titles, tags and uploads count too. An upload of 700 chunks takes about 150,000 tokens.
  userTokensPerDay: "1000000"
  userTokensPerMonth: "10000000"
  # There is no tokensPerMinute, as all users would share it, and one upload could use it up.
