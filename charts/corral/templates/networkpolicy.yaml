{{- if .Values.networkPolicy.enabled }}
{{- $gateways := dict "root" . "component" "gateway" "name" "corral" }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "corral.metadata" $gateways | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "corral.selector" $gateways | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 2330, protocol: TCP}]
      {{- with .Values.networkPolicy.clients }}
      from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: corral}
        {{- with $.Values.sidecar.namespaces }}
        - namespaceSelector:
            matchExpressions:
              - {key: kubernetes.io/metadata.name, operator: In, values: {{ toJson . }}}
          podSelector:
            matchExpressions:
              - {key: corral.dev/inject, operator: In, values: [{{ $.Release.Namespace | quote }}, "true"]}
        {{- end }}
        {{- toYaml . | nindent 8 }}
      {{- end }}
    - ports: [{port: 2331, protocol: TCP}]
      from:
        - podSelector:
            matchLabels:
              {{- include "corral.selector" (dict "component" "operator") | nindent 14 }}
        {{- with .Values.networkPolicy.monitoring }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
