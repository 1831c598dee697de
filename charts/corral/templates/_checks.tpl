{{/*
Checks of the cluster, for what Helm would report only as a timeout, or halfway through an upgrade.
They render nothing, so the manifests are the same with and without a cluster.
Helm prints a template's name if a lookup in it is forbidden, an error that no template can catch.
*/}}

{{/* Empty for "no". With no RoleBinding here but the chart's, the installer's rights are cluster-wide. */}}
{{- define "corral.hasClusterRights" -}}
{{- $answer := "yes" -}}
{{- range (lookup "rbac.authorization.k8s.io/v1" "RoleBinding" .Release.Namespace "").items -}}
  {{- if ne (dig "labels" "app.kubernetes.io/name" "" .metadata) "corral" }}{{ $answer = "" }}{{ end -}}
{{- end -}}
{{- $answer -}}
{{- end }}

{{/* Refuses claims that nothing would bind. A parent chart may bring its own class or volumes. */}}
{{- define "corral.checkStorage" -}}
{{- $claims := dict -}}
{{- with .Values.sessions -}}
  {{- if and (eq (include "corral.database" $) "volume") .storage.check (not .storage.storageClass) -}}
    {{- if not .enabled -}}
      {{- $_ := set $claims "corral-sessions" (dict "values" "sessions" "holds" "usage" "otherwise" "usage.enabled=false to go without usage and budgets") -}}
    {{- else if $.Release.IsInstall -}}
      {{- $off := ternary "sessions.enabled=false,usage.enabled=false" "sessions.enabled=false" (eq (toString ($.Values.usage).enabled) "true") -}}
      {{- $_ := set $claims "corral-sessions" (dict "values" "sessions" "holds" "chats and usage" "otherwise" (printf "%s to go without /v1/chat, usage and budgets" $off)) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- with .Values.ollama -}}
  {{- if and .enabled (not .storage.emptyDir) .storage.check (not .storage.storageClass) -}}
    {{- $_ := set $claims "data-corral-ollama-0" (dict "values" "ollama" "holds" "models" "otherwise" "ollama.storage.emptyDir=true to pull them at each start") -}}
  {{- end -}}
{{- end -}}
{{- if and $claims .Chart.IsRoot -}}
{{- include "corral.findStorage (skip it with --set sessions.storage.check=false,ollama.storage.check=false)" (dict "root" . "claims" $claims) -}}
{{- end -}}
{{- end }}

{{- define "corral.findStorage (skip it with --set sessions.storage.check=false,ollama.storage.check=false)" -}}
{{- $namespace := .root.Release.Namespace -}}
{{- $claims := .claims -}}
{{- range keys $claims -}}
  {{- if lookup "v1" "PersistentVolumeClaim" $namespace . }}{{ $_ := unset $claims . }}{{ end -}}
{{- end -}}
{{- if and $claims (include "corral.hasClusterRights" .root) -}}
{{- /* With no cluster, as in `helm template` and Argo CD, even the list is missing. */ -}}
{{- with lookup "storage.k8s.io/v1" "StorageClass" "" "" -}}
  {{- $hasDefault := false -}}
  {{- $names := list -}}
  {{- range .items -}}
    {{- $names = append $names .metadata.name -}}
    {{- $marks := pick (.metadata.annotations | default dict) "storageclass.kubernetes.io/is-default-class" "storageclass.beta.kubernetes.io/is-default-class" -}}
    {{- if has "true" (values $marks) }}{{ $hasDefault = true }}{{ end -}}
  {{- end -}}
  {{- if not $hasDefault -}}
    {{- $free := 0 -}}
    {{- range (lookup "v1" "PersistentVolume" "" "").items -}}
      {{- $claim := .spec.claimRef | default dict -}}
      {{- if eq $claim.namespace $namespace }}{{ $_ := unset $claims $claim.name }}{{ end -}}
      {{- if not (or $claim .spec.storageClassName) }}{{ $free = add1 $free }}{{ end -}}
    {{- end -}}
    {{- if gt (len $claims) $free -}}
      {{- $message := printf "The cluster has no default StorageClass and %s without a class, so a claim would never be bound." (ternary "no free volume" "too few free volumes" (eq $free 0)) -}}
      {{- range $claims -}}
        {{- $message = printf "%s For %s, set %s.storage.storageClass (the cluster has: %s), or %s, or %s.storage.check=false if the volume comes later." $message .holds .values (join ", " $names | default "none") .otherwise .values -}}
      {{- end -}}
      {{- fail $message -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- end -}}
{{- end }}

{{/* Helm never upgrades CRDs. */}}
{{- define "corral.checkCRDs (skip it with --set ollama.checkCRDs=false)" -}}
{{- if include "corral.hasClusterRights" . -}}
{{- with lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" "ollamaendpoints.corral.dev" -}}
  {{- if not (dig "schema" "openAPIV3Schema" "properties" "spec" "properties" "scale" "" (first .spec.versions)) -}}
    {{- fail "The cluster's CRDs are older than this chart: an OllamaEndpoint there has no spec.scale. First run: kubectl apply --server-side --force-conflicts -f crds/" -}}
  {{- end -}}
{{- end -}}
{{- end -}}
{{- end }}

{{- define "corral.checkOllamaVolumes" -}}
{{- $wanted := include "corral.ollamaVolumes" . -}}
{{- $running := lookup "apps/v1" "StatefulSet" .Release.Namespace "corral-ollama" | dig "metadata" "annotations" "corral.dev/volumes" $wanted -}}
{{- if ne $running $wanted -}}
{{- fail (printf "ollama.storage would change the servers' volumes from %s to %s, which a StatefulSet does not allow. First run: kubectl -n %s delete statefulset corral-ollama. That stops the servers until the upgrade. Claims that exist keep their size and class, so edit or delete them too." $running $wanted .Release.Namespace) -}}
{{- end -}}
{{- end }}
