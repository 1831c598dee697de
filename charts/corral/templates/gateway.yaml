{{- $gateway := dict "root" . "component" "gateway" "serves" "clients" "name" "corral" "probePort" "admin" "metricsPort" "2331" }}
{{- if ge (int .Values.gateway.preStopSeconds) (int .Values.gateway.terminationGracePeriodSeconds) }}
{{- fail "gateway.terminationGracePeriodSeconds must be above gateway.preStopSeconds, or open streams get no time to finish" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "corral.metadata" $gateway | nindent 2 }}
spec:
  replicas: {{ .Values.gateway.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels:
      {{- include "corral.selector" $gateway | nindent 6 }}
  template:
    {{- include "corral.gatewayPod" $gateway | nindent 4 }}
