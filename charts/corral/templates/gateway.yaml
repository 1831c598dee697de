{{- if eq (toString .Values.enabled) "false" }}
{{- fail "enabled=false takes effect only through a parent chart: give this dependency a `condition` in its Chart.yaml" }}
{{- end }}
{{- $gateway := dict "root" . "component" "gateway" "serves" "clients" "name" "corral" "probePort" "admin" "metricsPort" "2331" }}
{{- $autoscaling := .Values.gateway.autoscaling }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "corral.metadata" $gateway | nindent 2 }}
spec:
  {{- if not $autoscaling.enabled }}
  replicas: {{ .Values.gateway.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels:
      {{- include "corral.selector" $gateway | nindent 6 }}
  template:
    {{- include "corral.gatewayPod" $gateway | nindent 4 }}
{{- if .Values.podDisruptionBudget.enabled }}
---
{{ include "corral.disruptionBudget" $gateway }}
{{- end }}
{{- if $autoscaling.enabled }}
{{- if gt (int $autoscaling.minReplicas) (int $autoscaling.maxReplicas) }}
{{- fail "gateway.autoscaling.minReplicas must not be above maxReplicas" }}
{{- end }}
{{- $resources := .Values.gateway.resources | default dict }}
{{- if not (or ($resources.requests).cpu ($resources.limits).cpu) }}
{{- fail "gateway.autoscaling needs gateway.resources.requests.cpu, which its target is a share of" }}
{{- end }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "corral.metadata" $gateway | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: corral}
  minReplicas: {{ int $autoscaling.minReplicas }}
  maxReplicas: {{ int $autoscaling.maxReplicas }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ int $autoscaling.cpuPercent }}}
{{- end }}
