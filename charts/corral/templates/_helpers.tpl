{{/*
Object names are fixed, not made from the release's: a namespace holds one pool.
The helpers that take a dict want "root" (the top context) and "component".
The operator configures every Pod of the component "gateway"; "serves" tells its two kinds apart.
*/}}

{{- define "corral.selector" -}}
app.kubernetes.io/name: corral
app.kubernetes.io/component: {{ .component }}
{{- with .serves }}
corral.dev/serves: {{ . }}
{{- end }}
{{- end }}

{{- define "corral.labels" -}}
{{ include "corral.selector" . }}
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
app.kubernetes.io/version: {{ .root.Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .root.Release.Service }}
{{- end }}

{{/* Also takes "name". */}}
{{- define "corral.metadata" -}}
name: {{ .name }}
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- include "corral.labels" . | nindent 2 }}
{{- end }}

{{/* Also takes "metricsPort", if the Pod has one. The chart's labels win over the user's, since selectors rely on them. */}}
{{- define "corral.podMetadata" -}}
{{- $values := get .root.Values .component -}}
{{- $annotations := dict -}}
{{- if and .metricsPort .root.Values.metrics.scrapeAnnotations (not .root.Values.metrics.podMonitor.enabled) -}}
{{- $annotations = dict "prometheus.io/scrape" "true" "prometheus.io/port" .metricsPort "prometheus.io/path" "/metrics" -}}
{{- end -}}
labels:
  {{- merge (include "corral.labels" . | fromYaml) ($values.podLabels | default dict) | toYaml | nindent 2 }}
{{- with mergeOverwrite $annotations ($values.podAnnotations | default dict) }}
annotations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- define "corral.podSpec" -}}
{{- $values := get .root.Values .component -}}
# The Service named corral would otherwise set CORRAL_PORT=tcp://..., which is also a setting's name.
enableServiceLinks: false
{{- with .root.Values.podSecurityContext }}
securityContext:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- with .root.Values.imagePullSecrets }}
imagePullSecrets:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- range $field := list "nodeSelector" "tolerations" "affinity" }}
{{- with get $values $field }}
{{ $field }}:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
{{- with $values.priorityClassName }}
priorityClassName: {{ . | quote }}
{{- end }}
{{- $spread := $values.topologySpreadConstraints }}
{{- $ours := dict "labelSelector" (dict "matchLabels" (include "corral.selector" . | fromYaml)) }}
{{- if $spread }}
topologySpreadConstraints:
  {{- range $spread }}
  - {{ ternary . (merge (deepCopy .) $ours) (hasKey . "labelSelector") | toYaml | indent 4 | trim }}
  {{- end }}
{{- end }}
{{- end }}

{{/* The same for an image whose own user is root. */}}
{{- define "corral.podSpecWithUser" -}}
{{- $spec := include "corral.podSpec" . | fromYaml -}}
{{- with (get .root.Values .component).runAsUser -}}
{{- $_ := set $spec "securityContext" (merge ($spec.securityContext | default dict) (dict "runAsUser" (int .))) -}}
{{- end -}}
{{- toYaml $spec -}}
{{- end }}

{{- define "corral.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{/* Takes the top context. For objects outside the namespace, where two pools must not meet. */}}
{{- define "corral.outsideName" -}}
corral-{{ .Release.Namespace }}
{{- end }}

{{/* Also takes "name". */}}
{{- define "corral.disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "corral.metadata" . | nindent 2 }}
spec:
  # Unlike minAvailable, this lets a node with the only replica be drained.
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "corral.selector" . | nindent 6 }}
{{- end }}

{{/* Also takes "probePort". */}}
{{- define "corral.container" -}}
{{- $image := .root.Values.image -}}
name: {{ .component }}
image: {{ include "corral.image" .root | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
{{- with .root.Values.securityContext }}
securityContext:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- with (get .root.Values .component).resources }}
resources:
  {{- toYaml . | nindent 2 }}
{{- end }}
startupProbe:
  httpGet: {path: /livez, port: {{ .probePort }}}
  periodSeconds: 1
  timeoutSeconds: 3
  failureThreshold: 120
readinessProbe:
  httpGet: {path: /readyz, port: {{ .probePort }}}
  periodSeconds: 3
  timeoutSeconds: 3
livenessProbe:
  httpGet: {path: /livez, port: {{ .probePort }}}
  periodSeconds: 10
  timeoutSeconds: 5
  failureThreshold: 6
{{- end }}

{{/* What all webhooks share. Takes "root", "path", and in "label" the value of corral.dev/inject. */}}
{{- define "corral.webhook" -}}
admissionReviewVersions: [v1]
sideEffects: None
timeoutSeconds: 10
# The operator sets caBundle. Rendered here, even empty, every sync would wipe it.
clientConfig:
  service: {name: corral-webhook, namespace: {{ .root.Release.Namespace | quote }}, path: {{ .path }}, port: 443}
objectSelector:
  matchLabels:
    corral.dev/inject: {{ .label | quote }}
rules:
  - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods], scope: Namespaced}
{{- end }}

{{/* The rest take the top context. This one is empty for "no". */}}
{{- define "corral.runsValkey" -}}
{{- if and .Values.valkey.enabled (not .Values.valkey.external.secretRef.name) }}yes{{ end -}}
{{- end }}

{{/* Empty for "no". After `helm upgrade --reuse-values` there may be no `usage` at all. */}}
{{- define "corral.keepsUsage" -}}
{{- $given := (.Values.usage).enabled -}}
{{- if kindIs "bool" $given | ternary $given .Values.sessions.enabled }}yes{{ end -}}
{{- end }}

{{/* Where chats and usage are kept: "volume", "postgresql", or empty if both are off. */}}
{{- define "corral.database" -}}
{{- if or .Values.sessions.enabled (include "corral.keepsUsage" .) -}}
{{- ternary "volume" "postgresql" (empty .Values.sessions.database.secretRef.name) -}}
{{- end -}}
{{- end }}

{{/* Not optional: a Pod that started before the operator made it would never get the password. */}}
{{- define "corral.valkeyPassword" -}}
{name: VALKEY_PASSWORD, valueFrom: {secretKeyRef: {name: corral-valkey, key: password}}}
{{- end }}

{{- define "corral.scheme" -}}
{{ ternary "http" "https" (empty .Values.tls.secretName) }}
{{- end }}

{{- define "corral.tlsName" -}}
{{ .Values.tls.serverName | default (printf "corral.%s.svc" .Release.Namespace) }}
{{- end }}

{{/* A volume with the CA and without the private key. Empty if there is no CA to mount. */}}
{{- define "corral.caVolume" -}}
{{- if and .Values.tls.secretName .Values.tls.privateCA -}}
{name: ca, secret: {secretName: {{ .Values.tls.secretName | quote }}, items: [{key: ca.crt, path: ca.crt}]}}
{{- end -}}
{{- end }}
