{{- /* The operator may set the replicas of these workloads, and see whether an autoscaler does too. */}}
{{- $targets := .Values.scaleTargets | default list }}
{{- if (.Values.ollama).enabled }}
{{- $targets = append $targets (dict "kind" "StatefulSet" "name" "corral-ollama") }}
{{- end }}
{{- $byNamespace := dict }}
{{- range $targets }}
{{- $namespace := .namespace | default $.Release.Namespace }}
{{- $names := dig $namespace .kind list $byNamespace }}
{{- $_ := mergeOverwrite $byNamespace (dict $namespace (dict .kind (append $names .name | uniq))) }}
{{- end }}
{{- $name := printf "%s:scale" (include "corral.outsideName" .) }}
{{- $labels := include "corral.labels" (dict "root" . "component" "operator") }}
{{- range $namespace, $byKind := $byNamespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ $namespace | quote }}
  labels:
    {{- $labels | nindent 4 }}
rules:
  {{- range $kind, $names := $byKind }}
  - apiGroups: [apps]
    resources: [{{ lower $kind }}s/scale]
    resourceNames: {{ toJson $names }}
    verbs: [get, patch]
  {{- end }}
  - apiGroups: [autoscaling]
    resources: [horizontalpodautoscalers]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  namespace: {{ $namespace | quote }}
  labels:
    {{- $labels | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name | quote }}}
subjects:
  - {kind: ServiceAccount, name: corral-operator, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}
