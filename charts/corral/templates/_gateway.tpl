{{/* The Pod template of both kinds of gateway. */}}
{{- define "corral.gatewayPod" -}}
{{- $values := .root.Values.gateway -}}
{{- $sessions := .root.Values.sessions -}}
{{- $database := include "corral.database" .root -}}
{{- $hasVolume := eq .serves "sessions" -}}
{{- $needsSpool := and (include "corral.keepsUsage" .root) (not $hasVolume) -}}
{{- range concat ($values.extraVolumeMounts | default list) ($values.extraEnv | default list) -}}
{{- if or (eq (clean (.mountPath | default "")) "/data") (eq .name "XDG_DATA_HOME") }}{{ $needsSpool = false }}{{ end -}}
{{- end -}}
{{- $tls := .root.Values.tls -}}
{{- $valkey := .root.Values.valkey -}}
{{- $hosts := $values.allowHosts | default list -}}
{{- range list .root.Values.ingress .root.Values.httpRoute -}}
{{- if .enabled }}{{ $hosts = concat $hosts .hosts }}{{ end -}}
{{- end -}}
metadata:
  {{- include "corral.podMetadata" . | nindent 2 }}
spec:
  {{- include "corral.podSpec" . | nindent 2 }}
  automountServiceAccountToken: false
  # The gateway ends what is left itself, with an error frame, before the kubelet would kill it.
  terminationGracePeriodSeconds: {{ add $values.shutdown.delaySeconds $values.shutdown.graceSeconds 15 }}
  containers:
    - {{ include "corral.container" . | indent 6 | trim }}
      args:
        - serve
        - "--host=::"
        - "--admin-host=::"
        - --seal-key-file=/etc/corral/seal-key
        - --snapshot-file=/etc/corral/snapshot
        - --max-body-mib={{ int $values.maxBodyMiB }}
        - --shutdown-delay={{ int $values.shutdown.delaySeconds }}
        - --shutdown-grace={{ int $values.shutdown.graceSeconds }}
        {{- range $values.allowOrigins }}
        - {{ printf "--allow-origin=%s" . | quote }}
        {{- end }}
        {{- range uniq $hosts }}
        - {{ printf "--allow-host=%s" . | quote }}
        {{- end }}
        {{- if $values.allowDelete }}
        - --allow-delete
        {{- end }}
        {{- if $values.truncate }}
        - --truncate
        {{- end }}
        {{- with $values.ollamaVersion }}
        - {{ printf "--ollama-version=%s" . | quote }}
        {{- end }}
        {{- with $values.defaultModel }}
        - {{ printf "--default-model=%s" . | quote }}
        {{- end }}
        {{- if not $values.requestLog }}
        - --no-request-log
        {{- end }}
        {{- if $valkey.enabled }}
        {{- $replicas := ternary $values.autoscaling.minReplicas $values.replicas $values.autoscaling.enabled }}
        {{- $keepers := ternary 1 0 (eq $database "volume") }}
        - --replicas={{ add $replicas $keepers | max 1 }}
        {{- end }}
        {{- if $tls.secretName }}
        - --tls-cert=/etc/corral-tls/tls.crt
        - --tls-key=/etc/corral-tls/tls.key
        {{- end }}
        {{- if not $sessions.enabled }}
        - --no-sessions
        {{- end }}
        {{- if not (include "corral.keepsUsage" .root) }}
        - --no-usage
        {{- else if (.root.Values.usage).timezone }}
        - {{ printf "--timezone=%s" .root.Values.usage.timezone | quote }}
        {{- end }}
        {{- if and (eq $database "volume") (not $hasVolume) }}
        {{- /* Usage goes where the chats go, unless a flag says otherwise. */}}
        - --{{ ternary "sessions" "usage" $sessions.enabled }}-url={{ include "corral.scheme" .root }}://corral-sessions:2330
        {{- if $tls.secretName }}
        - --forward-tls-name={{ include "corral.tlsName" .root }}
        {{- if $tls.privateCA }}
        - --forward-ca=/etc/corral-tls/ca.crt
        {{- end }}
        {{- end }}
        {{- else if and $sessions.enabled $sessions.ttl }}
        - --session-ttl={{ $sessions.ttl }}
        {{- end }}
      {{- $env := list }}
      {{- if eq $database "postgresql" }}
      {{- $env = list (dict "name" "CORRAL_DATABASE" "valueFrom" (dict "secretKeyRef" $sessions.database.secretRef)) }}
      {{- end }}
      {{- if include "corral.runsValkey" .root }}
      {{- $env = append $env (include "corral.valkeyPassword" .root | fromYaml) }}
      {{- $env = append $env (dict "name" "CORRAL_VALKEY" "value" "valkey://:$(VALKEY_PASSWORD)@corral-valkey:6379") }}
      {{- else if $valkey.enabled }}
      {{- $env = append $env (dict "name" "CORRAL_VALKEY" "valueFrom" (dict "secretKeyRef" $valkey.external.secretRef)) }}
      {{- end }}
      {{- /* Unsent usage there outlives a killed container. An emptyDir would make `kubectl drain` refuse. */}}
      {{- if $needsSpool }}
      {{- $env = append $env (dict "name" "XDG_DATA_HOME" "value" "/dev/shm") }}
      {{- end }}
      {{- with concat $env ($values.extraEnv | default list) }}
      env:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      ports:
        - {name: http, containerPort: 2330}
        - {name: admin, containerPort: 2331}
      volumeMounts:
        - {name: snapshot, mountPath: /etc/corral, readOnly: true}
        {{- if $tls.secretName }}
        - {name: tls, mountPath: /etc/corral-tls, readOnly: true}
        {{- end }}
        {{- if $hasVolume }}
        - {name: chats, mountPath: /data}
        {{- end }}
        {{- with $values.extraVolumeMounts }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
  volumes:
    # Not optional: the Pod waits for the operator to create it, and never starts without a key.
    - name: snapshot
      secret: {secretName: corral-snapshot}
    {{- with $tls.secretName }}
    - name: tls
      secret: {secretName: {{ . | quote }}}
    {{- end }}
    {{- if $hasVolume }}
    - name: chats
      persistentVolumeClaim: {claimName: corral-sessions}
    {{- end }}
    {{- with $values.extraVolumes }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}
