{{- if include "corral.runsValkey" . }}
{{- $valkey := dict "root" . "component" "valkey" "name" "corral-valkey" }}
{{- $values := .Values.valkey }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "corral.metadata" $valkey | nindent 2 }}
spec:
  replicas: 1
  # Two at once would split the gateways, and each half would fill every slot.
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "corral.selector" $valkey | nindent 6 }}
  template:
    metadata:
      {{- include "corral.podMetadata" $valkey | nindent 6 }}
    spec:
      {{- include "corral.podSpecWithUser" $valkey | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - name: valkey
          image: {{ printf "%s:%s" $values.image.repository $values.image.tag | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          terminationMessagePolicy: FallbackToLogsOnError
          {{- with .Values.securityContext }}
          securityContext:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          {{- with $values.resources }}
          resources:
            {{- toYaml . | nindent 12 }}
          {{- end }}
          # The config goes in by standard input, so that `ps` never shows the password.
          command:
            - sh
            - -c
            - |
              exec valkey-server - <<END
              requirepass "${VALKEY_PASSWORD:?}"
              save ""
              appendonly no
              END
          env:
            - {{ include "corral.valkeyPassword" . }}
          ports:
            - {name: valkey, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: valkey}
            periodSeconds: 2
            timeoutSeconds: 3
---
apiVersion: v1
kind: Service
metadata:
  {{- include "corral.metadata" $valkey | nindent 2 }}
spec:
  selector:
    {{- include "corral.selector" $valkey | nindent 4 }}
  ports:
    - {name: tcp-valkey, port: 6379, targetPort: valkey}
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "corral.metadata" $valkey | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "corral.selector" $valkey | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 6379, protocol: TCP}]
      from:
        - podSelector:
            matchLabels:
              {{- include "corral.selector" (dict "component" "gateway") | nindent 14 }}
{{- end }}
{{- end }}
