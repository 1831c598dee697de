apiVersion: v1
kind: Pod
metadata:
  {{- include "corral.metadata" (dict "root" . "component" "test" "name" "corral-test") | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  {{- /* It runs where a gateway may. */}}
  {{- omit (include "corral.podSpec" (dict "root" . "component" "gateway") | fromYaml) "topologySpreadConstraints" | toYaml | nindent 2 }}
  automountServiceAccountToken: false
  restartPolicy: Never
  containers:
    - name: test
      image: {{ include "corral.image" . | quote }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      {{- with .Values.securityContext }}
      securityContext:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with .Values.gateway.resources }}
      resources:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      env:
        - name: KEY
          valueFrom:
            secretKeyRef: {name: corral-default-key, key: key, optional: true}
      command:
        - python
        - -c
        - |
          import http.client, os, sys

          def expect(status, key):
              connection = http.client.HTTPConnection("corral", 11434, timeout=30)
              connection.request("GET", "/api/tags", headers={"Authorization": f"Bearer {key}"})
              reply = connection.getresponse()
              if reply.status != status:
                  sys.exit(f"/api/tags gave {reply.status}, not {status}: {reply.read(500)}")

          expect(401, "not-a-key")
          if key := os.environ.get("KEY", "").strip():
              expect(200, key)
