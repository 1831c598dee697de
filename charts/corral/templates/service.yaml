{{- $gateway := dict "root" . "component" "gateway" "serves" "clients" "name" "corral" }}
apiVersion: v1
kind: Service
metadata:
  {{- include "corral.metadata" $gateway | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  {{- with .Values.service.ipFamilyPolicy }}
  ipFamilyPolicy: {{ . }}
  {{- end }}
  selector:
    {{- include "corral.selector" $gateway | nindent 4 }}
  ports:
    {{- /* Meshes and some ingress controllers read the protocol from a port's name. */}}
    - {name: {{ include "corral.scheme" . }}-ollama, port: 11434, targetPort: http}
    - {name: {{ include "corral.scheme" . }}, port: 2330, targetPort: http}
