{{- $operator := dict "root" . "component" "operator" "name" "corral-operator" "probePort" "metrics" "metricsPort" "2332" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "corral.metadata" $operator | nindent 2 }}
spec:
  # One writer at a time. Gateways serve on while it is away.
  replicas: 1
  strategy: {type: Recreate}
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
            - --metrics-host=0.0.0.0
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
          volumeMounts:
            - {name: scratch, mountPath: /tmp}
      volumes:
        - name: scratch
          emptyDir: {medium: Memory, sizeLimit: 16Mi}
