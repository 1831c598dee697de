{{- if .Values.aggregatedRoles }}
{{- /* Under the release's own names, they clash neither with another release nor with crds/roles.yaml. */}}
{{ .Files.Get "files/roles.yaml" | replace "name: corral.dev:" (printf "name: %s:" (include "corral.outsideName" .)) }}
{{- end }}
