{{- $operator := dict "root" . "component" "operator" "name" "corral-operator" "probePort" "metrics" "metricsPort" "2332" }}
{{- $sidecar := .Values.sidecar }}
{{- $caVolume := and $sidecar.namespaces (include "corral.caVolume" .) }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "corral.metadata" $operator | nindent 2 }}
spec:
  {{- if $sidecar.namespaces }}
  # Labelled Pods cannot start without a webhook. Both replicas admit, and a Lease picks the writer.
  replicas: 2
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  {{- else }}
  # Gateways serve on while it is away.
  replicas: 1
  strategy: {type: Recreate}
  {{- end }}
  selector:
    matchLabels:
      {{- include "corral.selector" $operator | nindent 6 }}
  template:
    metadata:
      {{- include "corral.podMetadata" $operator | nindent 6 }}
    spec:
      {{- include "corral.podSpec" $operator | nindent 6 }}
      serviceAccountName: corral-operator
      containers:
        - {{ include "corral.container" $operator | indent 10 | trim }}
          command: [corral-operator]
          args:
            - --namespace={{ .Release.Namespace }}
            # Empty means every address, of IPv4 and IPv6.
            - --metrics-host=
            # This is the default. Other operators read it here, and wait for a Pod that lacks it.
            - --leader-elect
            {{- if include "corral.runsValkey" . }}
            - --valkey-secret=corral-valkey
            {{- end }}
            {{- if not (include "corral.keepsUsage" .) }}
            - --no-usage
            {{- end }}
            {{- range without .Values.serviceNamespaces .Release.Namespace }}
            - --service-namespace={{ . }}
            {{- end }}
            {{- if $sidecar.namespaces }}
            - --webhook-configuration={{ include "corral.outsideName" . }}
            {{- range $sidecar.namespaces }}
            - --sidecar-namespace={{ . }}
            {{- end }}
            - {{ printf "--sidecar-image=%s" (include "corral.image" .) | quote }}
            - --sidecar-pull-policy={{ .Values.image.pullPolicy }}
            {{- range $sidecar.imagePullSecrets }}
            - {{ printf "--sidecar-pull-secret=%s" .name | quote }}
            {{- end }}
            {{- with $sidecar.resources }}
            - {{ printf "--sidecar-resources=%s" (toJson .) | quote }}
            {{- end }}
            {{- if .Values.tls.secretName }}
            - --sidecar-tls
            {{- with .Values.tls.serverName }}
            - --sidecar-tls-name={{ . }}
            {{- end }}
            {{- end }}
            {{- if $caVolume }}
            - --sidecar-ca-file=/etc/corral-ca/ca.crt
            {{- end }}
            {{- end }}
          env:
            # Without it kopf asks for the user's name, which a cluster-assigned UID does not have.
            - name: POD_ID
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            {{- with .Values.operator.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: metrics, containerPort: 2332}
            {{- if $sidecar.namespaces }}
            - {name: webhook, containerPort: 2333}
            {{- end }}
          volumeMounts:
            - {name: scratch, mountPath: /tmp}
            {{- if $caVolume }}
            - {name: ca, mountPath: /etc/corral-ca, readOnly: true}
            {{- end }}
            {{- with .Values.operator.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: scratch
          emptyDir: {medium: Memory, sizeLimit: 16Mi}
        {{- with $caVolume }}
        - {{ . }}
        {{- end }}
        {{- with .Values.operator.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- if and $sidecar.namespaces .Values.podDisruptionBudget.enabled }}
---
{{ include "corral.disruptionBudget" $operator }}
{{- end }}
