{{- $route := .Values.httpRoute }}
{{- if $route.enabled }}
{{- if not $route.parentRefs }}
{{- fail "httpRoute.parentRefs needs at least one Gateway" }}
{{- end }}
# Defaults are written out, since GitOps tools would take them for drift.
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  {{- include "corral.metadata" (dict "root" . "component" "gateway" "name" "corral") | nindent 2 }}
  {{- with $route.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  parentRefs:
    {{- range $route.parentRefs }}
    - {{ mergeOverwrite (dict "group" "gateway.networking.k8s.io" "kind" "Gateway") . | toJson }}
    {{- end }}
  {{- with $route.hosts }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    - matches:
        - path: {type: PathPrefix, value: /}
      backendRefs:
        - {group: "", kind: Service, name: corral, port: 2330, weight: 1}
      # None: the gateway has its own, and a proxy's default would cut long answers.
      timeouts: {request: 0s}
{{- if .Values.tls.secretName }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: BackendTLSPolicy
metadata:
  {{- include "corral.metadata" (dict "root" . "component" "gateway" "name" "corral") | nindent 2 }}
spec:
  targetRefs:
    - {group: "", kind: Service, name: corral}
  validation:
    hostname: {{ include "corral.tlsName" . | quote }}
    {{- if $route.caConfigMap }}
    caCertificateRefs:
      - {group: "", kind: ConfigMap, name: {{ $route.caConfigMap | quote }}}
    {{- else if .Values.tls.privateCA }}
    caCertificateRefs:
      - {group: "", kind: Secret, name: {{ .Values.tls.secretName | quote }}}
    {{- else }}
    wellKnownCACertificates: System
    {{- end }}
{{- end }}
{{- end }}
