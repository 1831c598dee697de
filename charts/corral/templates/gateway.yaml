{{- $gateway := dict "root" . "component" "gateway" "name" "corral" "probePort" "admin" "metricsPort" "2331" }}
{{- if ge (int .Values.gateway.preStopSeconds) (int .Values.gateway.terminationGracePeriodSeconds) }}
{{- fail "gateway.terminationGracePeriodSeconds must be above gateway.preStopSeconds, or open streams get no time to finish" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "corral.metadata" $gateway | nindent 2 }}
spec:
  replicas: {{ .Values.gateway.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels:
      {{- include "corral.selector" $gateway | nindent 6 }}
  template:
    metadata:
      {{- include "corral.podMetadata" $gateway | nindent 6 }}
    spec:
      {{- include "corral.podSpec" $gateway | nindent 6 }}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ int .Values.gateway.terminationGracePeriodSeconds }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "corral.selector" $gateway | nindent 14 }}
      containers:
        - {{ include "corral.container" $gateway | indent 10 | trim }}
          args:
            - serve
            - --host=0.0.0.0
            - --admin-host=0.0.0.0
            - --seal-key-file=/etc/corral/seal-key
            - --snapshot-file=/etc/corral/snapshot
            - --max-body-mib={{ int .Values.gateway.maxBodyMiB }}
            {{- range .Values.gateway.allowOrigins }}
            - {{ printf "--allow-origin=%s" . | quote }}
            {{- end }}
            {{- range .Values.gateway.allowHosts }}
            - {{ printf "--allow-host=%s" . | quote }}
            {{- end }}
            {{- if .Values.gateway.allowDelete }}
            - --allow-delete
            {{- end }}
            {{- with .Values.gateway.ollamaVersion }}
            - {{ printf "--ollama-version=%s" . | quote }}
            {{- end }}
          {{- with .Values.gateway.extraEnv }}
          env:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          ports:
            - {name: http, containerPort: 2330}
            - {name: admin, containerPort: 2331}
          lifecycle:
            preStop:
              exec:
                command: [sleep, {{ int .Values.gateway.preStopSeconds | quote }}]
          volumeMounts:
            - {name: snapshot, mountPath: /etc/corral, readOnly: true}
      volumes:
        # Not optional: the Pod waits for the operator to create it, and never starts without a key.
        - name: snapshot
          secret: {secretName: corral-snapshot}
