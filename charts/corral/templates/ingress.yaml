{{- $ingress := .Values.ingress }}
{{- if $ingress.enabled }}
{{- if not $ingress.hosts }}
{{- fail "ingress.hosts needs at least one name" }}
{{- end }}
{{- /* Buffers would hold tokens back. The timeouts outlast the gateway's own: 5 minutes in the queue and 60 for a reply. */}}
{{- $forStreams := dict
  "nginx.ingress.kubernetes.io/proxy-buffering" "off"
  "nginx.ingress.kubernetes.io/proxy-request-buffering" "off"
  "nginx.ingress.kubernetes.io/proxy-read-timeout" "4000"
  "nginx.ingress.kubernetes.io/proxy-send-timeout" "4000"
  "nginx.ingress.kubernetes.io/proxy-body-size" (printf "%dm" (int .Values.gateway.maxBodyMiB))
}}
{{- $toBackend := dict }}
{{- with .Values.tls.secretName }}
{{- $_ := set $toBackend "nginx.ingress.kubernetes.io/backend-protocol" "HTTPS" }}
{{- if $.Values.tls.privateCA }}
{{- $toBackend = merge $toBackend (dict
  "nginx.ingress.kubernetes.io/proxy-ssl-secret" (printf "%s/%s" $.Release.Namespace .)
  "nginx.ingress.kubernetes.io/proxy-ssl-name" (include "corral.tlsName" $)
  "nginx.ingress.kubernetes.io/proxy-ssl-verify" "on"
  "nginx.ingress.kubernetes.io/proxy-ssl-verify-depth" "3"
) }}
{{- end }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "corral.metadata" (dict "root" . "component" "gateway" "name" "corral") | nindent 2 }}
  annotations:
    {{- mergeOverwrite $forStreams $toBackend ($ingress.annotations | default dict) | toYaml | nindent 4 }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ . | quote }}
  {{- end }}
  {{- with $ingress.tlsSecretName }}
  tls:
    - {secretName: {{ . | quote }}, hosts: {{ toJson $ingress.hosts }}}
  {{- end }}
  rules:
    {{- range $ingress.hosts }}
    - host: {{ . | quote }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: corral, port: {number: 2330}}
    {{- end }}
{{- end }}
