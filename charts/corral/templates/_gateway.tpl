{{/* The Pod template of both kinds of gateway. */}}
{{- define "corral.gatewayPod" -}}
{{- $values := .root.Values.gateway -}}
{{- $sessions := .root.Values.sessions -}}
{{- $secret := $sessions.database.secretRef -}}
{{- $hasVolume := eq .serves "sessions" -}}
metadata:
  {{- include "corral.podMetadata" . | nindent 2 }}
spec:
  {{- include "corral.podSpec" . | nindent 2 }}
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: {{ int $values.terminationGracePeriodSeconds }}
  topologySpreadConstraints:
    - maxSkew: 1
      topologyKey: kubernetes.io/hostname
      whenUnsatisfiable: ScheduleAnyway
      labelSelector:
        matchLabels:
          {{- include "corral.selector" . | nindent 10 }}
  containers:
    - {{ include "corral.container" . | indent 6 | trim }}
      args:
        - serve
        - --host=0.0.0.0
        - --admin-host=0.0.0.0
        - --seal-key-file=/etc/corral/seal-key
        - --snapshot-file=/etc/corral/snapshot
        - --max-body-mib={{ int $values.maxBodyMiB }}
        {{- range $values.allowOrigins }}
        - {{ printf "--allow-origin=%s" . | quote }}
        {{- end }}
        {{- range $values.allowHosts }}
        - {{ printf "--allow-host=%s" . | quote }}
        {{- end }}
        {{- if $values.allowDelete }}
        - --allow-delete
        {{- end }}
        {{- with $values.ollamaVersion }}
        - {{ printf "--ollama-version=%s" . | quote }}
        {{- end }}
        {{- with $values.defaultModel }}
        - {{ printf "--default-model=%s" . | quote }}
        {{- end }}
        {{- if not $sessions.enabled }}
        - --no-sessions
        {{- else if not (or $hasVolume $secret.name) }}
        - --sessions-url=http://corral-sessions:2330
        {{- else if $sessions.ttl }}
        - --session-ttl={{ $sessions.ttl }}
        {{- end }}
      {{- $env := list }}
      {{- if and $sessions.enabled $secret.name }}
      {{- $env = list (dict "name" "CORRAL_DATABASE" "valueFrom" (dict "secretKeyRef" $secret)) }}
      {{- end }}
      {{- with concat $env ($values.extraEnv | default list) }}
      env:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      ports:
        - {name: http, containerPort: 2330}
        - {name: admin, containerPort: 2331}
      lifecycle:
        preStop:
          exec:
            command: [sleep, {{ int $values.preStopSeconds | quote }}]
      volumeMounts:
        - {name: snapshot, mountPath: /etc/corral, readOnly: true}
        {{- if $hasVolume }}
        - {name: chats, mountPath: /data}
        {{- end }}
  volumes:
    # Not optional: the Pod waits for the operator to create it, and never starts without a key.
    - name: snapshot
      secret: {secretName: corral-snapshot}
    {{- if $hasVolume }}
    - name: chats
      persistentVolumeClaim: {claimName: corral-sessions}
    {{- end }}
{{- end }}
