{{- if (.Values.ollama).enabled }}
{{- $ollama := dict "root" . "component" "ollama" "name" "corral-ollama" }}
{{- $storage := .Values.ollama.storage }}
{{- $pool := include "corral.ollamaPool" . | fromJson }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "corral.metadata" $ollama | nindent 2 }}
  annotations:
    corral.dev/volumes: {{ include "corral.ollamaVolumes" . | quote }}
spec:
  # The operator sets `replicas`, for a fixed number too. Were it ever rendered, the upgrade that dropped it
  # would cut the Pods to one, and the upgrade that brought it back would conflict with the operator.
  serviceName: corral-ollama
  # Under the default policy, a Pod that waits for a model would keep others from being made or replaced.
  podManagementPolicy: Parallel
  # Time for the gateways to find a new Pod's models before the next one stops.
  minReadySeconds: 5
  selector:
    matchLabels:
      {{- include "corral.selector" $ollama | nindent 6 }}
  template:
    {{- include "corral.ollamaPod" . | nindent 4 }}
  {{- if not $storage.emptyDir }}
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $storage.storageClass }}
        storageClassName: {{ . | quote }}
        {{- end }}
        resources:
          requests:
            storage: {{ $storage.size | quote }}
  {{- end }}
---
# The list is kept out of the Pods' template, so that a change to it restarts none.
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "corral.metadata" $ollama | nindent 2 }}
data:
  {{- $lines := "" }}
  {{- range $pool.models }}{{ $lines = print $lines .name "\n" }}{{ end }}
  models: {{ $lines | quote }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "corral.metadata" $ollama | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "corral.selector" $ollama | nindent 4 }}
  ports:
    - {name: http, port: 11434, targetPort: http}
---
apiVersion: corral.dev/v1alpha1
kind: OllamaEndpoint
metadata:
  {{- include "corral.metadata" $ollama | nindent 2 }}
spec:
  service: {name: corral-ollama, port: 11434}
  {{- toYaml $pool | nindent 2 }}
{{- if .Values.podDisruptionBudget.enabled }}
---
{{ include "corral.disruptionBudget" $ollama }}
{{- end }}
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "corral.metadata" $ollama | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "corral.selector" $ollama | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 11434, protocol: TCP}]
      from:
        {{- range list "gateway" "operator" }}
        - podSelector:
            matchLabels:
              {{- include "corral.selector" (dict "component" .) | nindent 14 }}
        {{- end }}
{{- end }}
{{- end }}
