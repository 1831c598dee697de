{{/* The chart's own Ollama servers. Each helper takes the top context. */}}

{{/* As JSON: the endpoint's `models`, each in its object form, and its `scale`. */}}
{{- define "corral.ollamaPool" -}}
{{- $models := list -}}
{{- range .Values.ollama.models -}}
{{- $models = append $models (ternary (dict "name" .) . (kindIs "string" .)) -}}
{{- end -}}
{{- $given := .Values.ollama.scale -}}
{{- $min := int $given.min -}}
{{- $max := int ($given.max | default (max $min 1)) -}}
{{- if gt $min $max -}}
{{- fail "ollama.scale.min must not be above ollama.scale.max" -}}
{{- end -}}
{{- if not (or $min $models) -}}
{{- fail "ollama.scale.min=0 needs ollama.models: only a request for one of them starts a server" -}}
{{- end -}}
{{- $target := dict "kind" "StatefulSet" "name" "corral-ollama" -}}
{{- toJson (dict "models" $models "scale" (dict "targetRef" $target "min" $min "max" $max "downAfter" $given.downAfter)) -}}
{{- end }}

{{/* The part of ollama.storage that Kubernetes lets no upgrade change. */}}
{{- define "corral.ollamaVolumes" -}}
{{- with .Values.ollama.storage -}}
{{- if and .emptyDir .storageClass -}}
{{- fail "ollama.storage.storageClass has no use with ollama.storage.emptyDir: set only one" -}}
{{- end -}}
{{- ternary "emptyDir" (printf "%s of %s" .size (ternary "the default class" (print "class " .storageClass) (empty .storageClass))) .emptyDir -}}
{{- end -}}
{{- end }}

{{- define "corral.ollamaPod" -}}
{{- $ollama := dict "root" . "component" "ollama" -}}
{{- $values := .Values.ollama -}}
{{- $spec := include "corral.podSpecWithUser" $ollama | fromYaml -}}
{{- $resources := deepCopy ($values.resources | default dict) -}}
{{- if $values.gpus -}}
{{- $_ := mergeOverwrite $resources (dict "limits" (dict $values.gpuResource (int $values.gpus))) -}}
{{- /* GPU nodes are often tainted with the name of their resource. */ -}}
{{- $toleration := dict "key" $values.gpuResource "operator" "Exists" "effect" "NoSchedule" -}}
{{- $_ = set $spec "tolerations" (append ($spec.tolerations | default list) $toleration | uniq) -}}
{{- end -}}
{{- $env := dict "HOME" "/data" "OLLAMA_MODELS" "/data/models" "OLLAMA_NO_CLOUD" "1" "OLLAMA_NUM_PARALLEL" (toString (int $values.parallel)) -}}
{{- range $values.extraEnv }}{{ $_ := unset $env .name }}{{ end -}}
metadata:
  {{- include "corral.podMetadata" $ollama | nindent 2 }}
spec:
  {{- toYaml $spec | nindent 2 }}
  {{- with $values.runtimeClassName }}
  runtimeClassName: {{ . | quote }}
  {{- end }}
  automountServiceAccountToken: false
  # The most that preStop can wait.
  terminationGracePeriodSeconds: {{ int $values.graceSeconds }}
  containers:
    - name: ollama
      image: {{ printf "%s:%s" $values.image.repository $values.image.tag | quote }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      terminationMessagePolicy: FallbackToLogsOnError
      {{- with .Values.securityContext }}
      securityContext:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with $resources }}
      resources:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      command: [ollama, serve]
      env:
        {{- range $name, $value := $env }}
        - {name: {{ $name }}, value: {{ $value | quote }}}
        {{- end }}
        {{- with $values.extraEnv }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      ports:
        - {name: http, containerPort: 11434}
      # A startup probe ends once it passes, so a model that is declared later makes no running Pod unready.
      startupProbe:
        exec:
          command: [sh, -c, {{ .Files.Get "files/ollama/has-models.sh" | quote }}, sh, /etc/corral/models]
        periodSeconds: 1
        timeoutSeconds: 10
        # A restart would not help a pull, and the Pod serves its other models meanwhile.
        failureThreshold: 1000000000
      readinessProbe:
        httpGet: {path: /api/version, port: http}
        periodSeconds: 2
        timeoutSeconds: 5
      livenessProbe:
        httpGet: {path: /api/version, port: http}
        periodSeconds: 20
        timeoutSeconds: 10
        failureThreshold: 6
      lifecycle:
        # Ollama cuts its streams on SIGTERM.
        preStop:
          exec:
            command: [sh, -c, {{ .Files.Get "files/ollama/wait-until-idle.sh" | quote }}]
      volumeMounts:
        - {name: data, mountPath: /data}
        - {name: scratch, mountPath: /tmp}
        - {name: declared, mountPath: /etc/corral, readOnly: true}
        {{- with $values.extraVolumeMounts }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
  volumes:
    {{- if $values.storage.emptyDir }}
    - {name: data, emptyDir: {sizeLimit: {{ $values.storage.size | quote }}}}
    {{- end }}
    - {name: scratch, emptyDir: {}}
    - {name: declared, configMap: {name: corral-ollama}}
    {{- with $values.extraVolumes }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}
