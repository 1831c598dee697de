# Values for Corral's chart; open-webui.yaml has the commands. This list replaces any that the release has.
sidecar:
  namespaces: [apps]
usage:
  enabled: true  # the budgets in limits.yaml need the ledger
