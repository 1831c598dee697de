# A Prometheus rule file for any number of pools. docs/alerts.md explains each alert.
# The chart narrows every `namespace=~".*"` to its own pool, so each selector needs one.
# Gateways all report the same servers and models: those gauges take max(), and only counters are summed.
groups:
  - name: corral
    rules:
      - alert: CorralServerDown
        # The first server of an endpoint that scales to zero is left to CorralNoServerStarts.
        expr: |
          max by (namespace, ollama_endpoint, server) (corral_endpoint_up{namespace=~".*"}) == 0
          unless on (namespace, ollama_endpoint) corral_endpoint_optional{namespace=~".*"} == 1
          unless on (namespace, ollama_endpoint) (
            corral_endpoint_wanted{namespace=~".*"}
            and on (namespace, ollama_endpoint)
            max by (namespace, ollama_endpoint) (corral_endpoint_ready_servers{namespace=~".*"}) == 0
          )
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No gateway reaches the server {{ $labels.server }} of {{ $labels.ollama_endpoint }}.
          runbook: Read the server's error in `kubectl describe ollamaendpoint`, then Ollama's log.

      - alert: CorralEndpointEmpty
        expr: |
          max by (namespace, ollama_endpoint) (corral_endpoint_ready_servers{namespace=~".*"}) == 0
          unless on (namespace, ollama_endpoint) corral_endpoint_optional{namespace=~".*"} == 1
          unless on (namespace, ollama_endpoint) corral_endpoint_wanted{namespace=~".*"}
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The endpoint {{ $labels.ollama_endpoint }} has no server that is up.
          runbook: Read the reason in `kubectl describe ollamaendpoint`. If its hosts may sleep, mark it `optional`.

      - alert: CorralModelHasNoServer
        expr: |
          max by (namespace, model) (corral_model_ready_servers{namespace=~".*"}) == 0
          unless on (namespace, model) corral_model_on_demand{namespace=~".*"}
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No server can answer for {{ $labels.model }}.
          runbook: Read the cause in `kubectl get corral`. Bring back, undrain or scale up its servers, or pull it on another.

      - alert: CorralNoServerStarts
        # Gateways know of demand while no operator runs. Only the operator knows of a first pull.
        expr: |
          max by (namespace, ollama_endpoint) (corral_endpoint_ready_servers{namespace=~".*"}) == 0
          and on (namespace, ollama_endpoint) corral_endpoint_wanted{namespace=~".*"}
          and on (namespace, ollama_endpoint) (
            corral_endpoint_wanted{namespace=~".*"} == 1 or corral_operator_desired_servers{namespace=~".*"} > 0
          )
          unless on (namespace, ollama_endpoint) corral_endpoint_optional{namespace=~".*"} == 1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: The endpoint {{ $labels.ollama_endpoint }} is needed, and no server of it comes up.
          runbook: Read `kubectl describe ollamaendpoint`, then the Events of its workload and Pods. Check that the operator runs.

      - alert: CorralScaleUpStalled
        expr: |
          max by (namespace, ollama_endpoint) (corral_operator_desired_servers{namespace=~".*"})
          > (max by (namespace, ollama_endpoint) (corral_endpoint_ready_servers{namespace=~".*"}) > 0)
          unless on (namespace, ollama_endpoint) corral_endpoint_optional{namespace=~".*"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The endpoint {{ $labels.ollama_endpoint }} needs {{ $value }} servers, and has fewer.
          runbook: Read the Events of the workload's Pods. If they are Pending, add nodes or lower `scale.max`.

      - alert: CorralQueueSaturated
        # Each gateway has its own queue, and one that is full turns requests away.
        expr: |
          max by (namespace, model) (
            corral_queue_depth{namespace=~".*"} / corral_queue_limit{namespace=~".*"}
          ) >= 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A queue for {{ $labels.model }} is {{ $value | humanizePercentage }} full.
          runbook: Add servers or an overflow backend, or limit the caller that uses the most tokens.

      - alert: CorralQueueRefusing
        expr: |
          sum by (namespace) (
            rate(corral_refusals_total{namespace=~".*", cause=~"queue_full|queue_timeout"}[5m])
          ) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests keep finding a queue full, or waiting too long in it.
          runbook: Find the model with the longest wait on the dashboard, and give it more servers.

      - alert: CorralErrorRate
        # Listings and health checks are left out, as clients poll them.
        expr: |
          sum by (namespace, model) (rate(corral_requests_total{namespace=~".*", status=~"5..",
            path!~"/|/api|/api/(tags|ps|version|show)|/v1/(models.*|health)|.other."}[5m]))
          / sum by (namespace, model) (rate(corral_requests_total{namespace=~".*",
            path!~"/|/api|/api/(tags|ps|version|show)|/v1/(models.*|health)|.other."}[5m])) > 0.05
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: '{{ $value | humanizePercentage }} of the requests for {{ or $labels.model "no known model" }} fail.'
          runbook: Find the server in the gateways' request log, then read that server's log.

      - alert: CorralSlowFirstToken
        expr: |
          histogram_quantile(0.95, sum by (namespace, model, le) (
            rate(corral_time_to_first_token_seconds_bucket{namespace=~".*"}[5m])
          )) > 30
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: One stream in 20 of {{ $labels.model }} waits {{ $value | humanizeDuration }} or more to start.
          runbook: See in the request log whether the time goes to the wait, the load or the prompt.

      - alert: CorralModelThrashing
        # For each server that held it. Ollama's default keep-alive of 5 minutes explains up to 3 loads.
        expr: |
          sum by (namespace, ollama_endpoint, model) (increase(corral_model_loads_total{namespace=~".*"}[15m]))
          / count by (namespace, ollama_endpoint, model) (
            max by (namespace, ollama_endpoint, model, server) (
              max_over_time(corral_model_loaded{namespace=~".*"}[15m])
            )
          ) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The servers of {{ $labels.ollama_endpoint }} load {{ $labels.model }} again and again.
          runbook: Give the models that evict each other separate servers or more memory, and have clients agree on `num_ctx`.

      - alert: CorralConfigNotDelivered
        # With the offset, a gateway that is one step behind a stream of changes is not late.
        expr: |
          min by (namespace) (corral_config_revision{namespace=~".*"})
          < max by (namespace) (
            corral_operator_config_revision{namespace=~".*"} offset 2m
            and corral_operator_leader{namespace=~".*"} offset 2m == 1
          )
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A gateway still runs revision {{ $value }} of the config, so it misses changes and revoked keys.
          runbook: Read the operator's log, and check that it can reach port 2331 of every gateway.

      - alert: CorralConfigFileBroken
        expr: max by (namespace, file) (corral_config_errors{namespace=~".*"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The manifest file {{ $labels.file }} is broken, so changes to it are not in use.
          runbook: Read the cause in `corral status` or the gateway's log, and mend or delete the file.

      - alert: CorralOperatorStalled
        # A gateway outside Kubernetes has no namespace, and needs no operator.
        expr: |
          count by (namespace) (corral_config_revision{namespace=~".*", namespace!=""})
          unless on (namespace) (
            time() - corral_operator_last_sync_timestamp_seconds{namespace=~".*"} < 300
            and corral_operator_leader{namespace=~".*"} == 1
          )
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: No operator is syncing the pool, so changes do not reach the gateways.
          runbook: Check that the operator runs and is scraped, then read its log.

      - alert: CorralNoGateway
        expr: |
          count by (namespace) (corral_operator_leader{namespace=~".*"})
          unless on (namespace) corral_config_revision{namespace=~".*"}
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Prometheus sees the operator but no gateway, so the other alerts cannot fire.
          runbook: Check that the gateways run, and that `networkPolicy.monitoring` lets Prometheus in.

      - alert: CorralValkeyLost
        expr: count by (namespace) (corral_valkey_up{namespace=~".*"} == 0)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Valkey is lost to {{ $value }} of the gateways, which serve on without sharing slots and quotas.
          runbook: Check that Valkey runs, then read the gateway's log.

      - alert: CorralBudgetNearlyUsed
        # Each gateway reports the whole pool's figure.
        expr: max by (namespace, key, team, period) (corral_budget_used_ratio{namespace=~".*"}) >= 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            The {{ if $labels.team }}team {{ $labels.team }}{{ else }}key {{ $labels.key }}{{ end }}
            has used {{ $value | humanizePercentage }} of its budget for the {{ $labels.period }}.
          runbook: Find who uses it with `corral usage`, and slow them down or raise the budget in its Secret.

      - alert: CorralUsageWaiting
        expr: sum by (namespace) (corral_usage_unsent_rows{namespace=~".*"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The ledger is away, and {{ $value }} rows of usage wait in the gateways.
          runbook: Read the cause in `corral status`, and bring back `corral-sessions-0` or the database. Delete no gateway's Pod until then.

      - alert: CorralUsageLost
        expr: sum by (namespace) (increase(corral_usage_dropped_total{namespace=~".*"}[30m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A gateway has dropped usage, as the ledger was away and its buffer full.
          runbook: Bring the ledger back. Reports and budgets miss those requests, whose counts are still in the request log.
