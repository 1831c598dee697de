{{- if .Values.sidecar.namespaces }}
{{- $operator := dict "root" . "component" "operator" "name" "corral-webhook" }}
{{- $name := include "corral.outsideName" . }}
{{- range list .Values.gateway .Values.operator .Values.valkey }}
{{- if hasKey (.podLabels | default dict) "corral.dev/inject" }}
{{- fail "podLabels must not have corral.dev/inject: the pool's own Pods would wait for themselves" }}
{{- end }}
{{- end }}
apiVersion: v1
kind: Service
metadata:
  {{- include "corral.metadata" $operator | nindent 2 }}
spec:
  selector:
    {{- include "corral.selector" $operator | nindent 4 }}
  ports:
    - {name: https, port: 443, targetPort: webhook}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: {{ $name }}
  labels:
    {{- include "corral.labels" $operator | nindent 4 }}
webhooks:
  - name: inject.corral.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    timeoutSeconds: 10
    # To see containers that later webhooks add.
    reinvocationPolicy: IfNeeded
    # The operator sets caBundle. Rendered here, even empty, every sync would wipe it.
    clientConfig:
      service: {name: corral-webhook, namespace: {{ .Release.Namespace | quote }}, path: /inject, port: 443}
    # No namespaceSelector: a labelled Pod of another namespace is to be refused, not to start without a sidecar.
    objectSelector:
      matchLabels:
        corral.dev/inject: {{ .Release.Namespace | quote }}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods], scope: Namespaced}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels:
    {{- include "corral.labels" $operator | nindent 4 }}
rules:
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [{{ $name }}]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "corral.labels" $operator | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: corral-operator, namespace: {{ .Release.Namespace | quote }}}
{{- end }}
