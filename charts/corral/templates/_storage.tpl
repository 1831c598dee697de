{{/*
Refuses a first install whose claim nothing would bind, which `--wait` reports only as a timeout.
It renders nothing, so the manifests are the same with and without a cluster.
A parent chart may bring its own class or volume, so a subchart is not checked.
*/}}
{{- define "corral.checkStorage" -}}
{{- $storage := .Values.sessions.storage -}}
{{- if and $storage.check .Release.IsInstall .Chart.IsRoot (not $storage.storageClass) -}}
{{- include "corral.findStorage (skip it with --set sessions.storage.check=false)" . -}}
{{- end -}}
{{- end }}

{{/* Helm prints this name if a lookup is forbidden, an error that no template can catch. */}}
{{- define "corral.findStorage (skip it with --set sessions.storage.check=false)" -}}
{{- $namespace := .Release.Namespace -}}
{{- /* With no RoleBinding here, the installer's rights are cluster-wide. Any other may not be able to look. */ -}}
{{- if not (or (lookup "v1" "PersistentVolumeClaim" $namespace "corral-sessions") (lookup "rbac.authorization.k8s.io/v1" "RoleBinding" $namespace "").items) -}}
{{- /* With no cluster, as in `helm template` and Argo CD, even the list is missing. */ -}}
{{- with lookup "storage.k8s.io/v1" "StorageClass" "" "" -}}
  {{- $found := false -}}
  {{- $names := list -}}
  {{- range .items -}}
    {{- $names = append $names .metadata.name -}}
    {{- $marks := pick (.metadata.annotations | default dict) "storageclass.kubernetes.io/is-default-class" "storageclass.beta.kubernetes.io/is-default-class" -}}
    {{- if has "true" (values $marks) }}{{ $found = true }}{{ end -}}
  {{- end -}}
  {{- if not $found -}}
    {{- range (lookup "v1" "PersistentVolume" "" "").items -}}
      {{- $claim := .spec.claimRef | default dict -}}
      {{- $reserved := and (eq $claim.namespace $namespace) (eq $claim.name "corral-sessions") -}}
      {{- if or $reserved (not (or $claim .spec.storageClassName)) }}{{ $found = true }}{{ end -}}
    {{- end -}}
  {{- end -}}
  {{- if not $found -}}
    {{- fail (printf "The cluster has no default StorageClass and no free volume without a class, so the volume for chats would never be bound. Set sessions.storage.storageClass (the cluster has: %s), or sessions.enabled=false to go without /v1/chat, or sessions.storage.check=false if the volume comes later." (join ", " $names | default "none")) -}}
  {{- end -}}
{{- end -}}
{{- end -}}
{{- end }}
