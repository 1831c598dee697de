# These add Corral's kinds to Kubernetes' own view, edit and admin. Each of those includes the one before it.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: corral.dev:view
  labels: {rbac.authorization.k8s.io/aggregate-to-view: "true"}
rules:
  - apiGroups: [corral.dev]
    resources: [ollamaendpoints, modelroutes]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: corral.dev:edit
  labels: {rbac.authorization.k8s.io/aggregate-to-edit: "true"}
rules:
  - apiGroups: [corral.dev]
    resources: [ollamaendpoints, modelroutes]
    verbs: [create, update, patch, delete, deletecollection]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: corral.dev:admin
  labels: {rbac.authorization.k8s.io/aggregate-to-admin: "true"}
rules:
  # Whoever installs the chart must hold the rights that it gives the operator.
  - apiGroups: [corral.dev]
    resources: [ollamaendpoints/status, modelroutes/status]
    verbs: [patch]
