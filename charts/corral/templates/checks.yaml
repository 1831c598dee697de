{{- include "corral.checkStorage" . }}
{{- if (.Values.ollama).enabled }}
{{- include "corral.checkOllamaVolumes" . }}
{{- if .Values.ollama.checkCRDs }}
{{- include "corral.checkCRDs (skip it with --set ollama.checkCRDs=false)" . }}
{{- end }}
{{- end }}
