{{- if .Values.sidecar.namespaces }}
{{- $operator := dict "root" . "component" "operator" "name" "corral-webhook" }}
{{- $name := include "corral.outsideName" . }}
{{- range list .Values.gateway .Values.operator .Values.valkey (.Values.ollama | default dict) }}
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
  # No namespaceSelector: a labelled Pod of another namespace is to be refused, not to start without a sidecar.
  - name: inject.corral.dev
    {{- include "corral.webhook" (dict "root" . "path" "/inject" "label" .Release.Namespace) | nindent 4 }}
    failurePolicy: Fail
    # To see containers that later webhooks add.
    reinvocationPolicy: IfNeeded
  # "true" names no pool, so each pool takes it only in the namespaces that it admits.
  - name: inject-true.corral.dev
    {{- include "corral.webhook" (dict "root" . "path" "/inject" "label" "true") | nindent 4 }}
    failurePolicy: Fail
    reinvocationPolicy: IfNeeded
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: In, values: {{ toJson .Values.sidecar.namespaces }}}
---
# Only after every pool's mutating webhook is it known that none took a Pod labelled "true".
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: {{ $name }}
  labels:
    {{- include "corral.labels" $operator | nindent 4 }}
webhooks:
  - name: injected.corral.dev
    {{- include "corral.webhook" (dict "root" . "path" "/validate" "label" "true") | nindent 4 }}
    # The Pods of other pools must not depend on this one.
    failurePolicy: Ignore
    matchConditions:
      - name: has-no-sidecar
        expression: "!has(object.spec.initContainers) || !object.spec.initContainers.exists(c, c.name == 'corral-sidecar')"
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels:
    {{- include "corral.labels" $operator | nindent 4 }}
rules:
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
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
