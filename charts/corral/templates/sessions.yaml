{{- if eq (include "corral.database" .) "volume" }}
{{- $keeper := dict "root" . "component" "gateway" "serves" "sessions" "name" "corral-sessions" "probePort" "admin" "metricsPort" "2331" }}
# Not a volumeClaimTemplate, whose size an upgrade could never change.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "corral.metadata" $keeper | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.sessions.storage.storageClass }}
  storageClassName: {{ . | quote }}
  {{- end }}
  resources:
    requests:
      storage: {{ .Values.sessions.storage.size | quote }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "corral.metadata" $keeper | nindent 2 }}
spec:
  replicas: 1
  serviceName: corral-sessions
  # Under the default policy, an upgrade cannot replace a Pod that never became ready.
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "corral.selector" $keeper | nindent 6 }}
  template:
    {{- include "corral.gatewayPod" $keeper | nindent 4 }}
---
# Not headless: with no ready Pod a call is refused at once, and no cached address outlives a Pod.
apiVersion: v1
kind: Service
metadata:
  {{- include "corral.metadata" $keeper | nindent 2 }}
spec:
  selector:
    {{- include "corral.selector" $keeper | nindent 4 }}
  ports:
    - {name: {{ include "corral.scheme" . }}, port: 2330, targetPort: http}
{{- end }}
