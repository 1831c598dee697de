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
  selector:
    {{- include "corral.selector" $gateway | nindent 4 }}
  ports:
    - {name: http-ollama, port: 11434, targetPort: http}
    - {name: http, port: 2330, targetPort: http}
