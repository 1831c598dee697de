{{- $metrics := .Values.metrics }}
{{- $namespace := .Release.Namespace }}
{{- $ours := dict "root" . "component" "monitoring" }}
{{- $labels := include "corral.labels" $ours | fromYaml }}
{{- if $metrics.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: corral
  namespace: {{ $namespace | quote }}
  labels:
    {{- merge dict $labels ($metrics.podMonitor.labels | default dict) | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: corral}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [gateway, operator]}
  podMetricsEndpoints:
    - port: admin
    - port: metrics
{{- end }}
{{- if $metrics.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: corral
  namespace: {{ $namespace | quote }}
  labels:
    {{- merge dict $labels ($metrics.prometheusRule.labels | default dict) | toYaml | nindent 4 }}
spec:
  {{- /* Narrowed to this pool, or each release would raise the alerts of all. */}}
  {{- .Files.Get "files/alerts.yaml" | replace `namespace=~".*"` (printf "namespace=%q" $namespace) | fromYaml | toYaml | nindent 2 }}
{{- end }}
{{- if $metrics.dashboard.enabled }}
{{- /* Grafana needs a uid, a title and a file name that no other pool's copy has. */}}
{{- $dashboard := .Files.Get "files/dashboard.json" | mustFromJson }}
{{- $_ := set $dashboard "uid" (printf "corral-%s" (sha256sum $namespace | trunc 12)) }}
{{- $_ = set $dashboard "title" (printf "Corral (%s)" $namespace) }}
{{- $_ = set (last $dashboard.templating.list) "current" (dict "text" $namespace "value" $namespace) }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: corral-dashboard
  namespace: {{ $namespace | quote }}
  labels:
    {{- merge dict $labels ($metrics.dashboard.labels | default dict) | toYaml | nindent 4 }}
data:
  {{ include "corral.outsideName" . }}.json: {{ toJson $dashboard | quote }}
{{- end }}
