{{- $operator := dict "root" . "component" "operator" "name" "corral-operator" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "corral.metadata" $operator | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "corral.metadata" $operator | nindent 2 }}
rules:
  - apiGroups: [corral.dev]
    resources: [ollamaendpoints, modelroutes]
    verbs: [get, list, watch]
  - apiGroups: [corral.dev]
    resources: [ollamaendpoints/status, modelroutes/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, list, watch, create, update]
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, create, update]
  - apiGroups: [""]
    resources: [pods, services]
    verbs: [get, list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [corral-operator]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "corral.metadata" $operator | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: corral-operator}
subjects:
  - {kind: ServiceAccount, name: corral-operator, namespace: {{ .Release.Namespace | quote }}}
{{- $name := include "corral.outsideName" . }}
{{- range without .Values.serviceNamespaces .Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ . | quote }}
  labels:
    {{- include "corral.labels" $operator | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [services]
    verbs: [list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list, watch]
  # For a Pod's OLLAMA_NUM_PARALLEL.
  - apiGroups: [""]
    resources: [pods]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  namespace: {{ . | quote }}
  labels:
    {{- include "corral.labels" $operator | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: corral-operator, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}
