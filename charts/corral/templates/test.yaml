{{- $caVolume := include "corral.caVolume" . }}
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
  {{- with $caVolume }}
  volumes:
    - {{ . }}
  {{- end }}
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
      {{- if $caVolume }}
      volumeMounts:
        - {name: ca, mountPath: /etc/corral-ca, readOnly: true}
      {{- end }}
      env:
        - name: KEY
          valueFrom:
            secretKeyRef: {name: corral-default-key, key: key, optional: true}
      command:
        - python
        - -c
        - |
          import http.client, json, os, ssl, sys

          def call(key, path, body):
              connection = http.client.HTTPConnection("corral", 11434, timeout=30)
              {{- if .Values.tls.secretName }}
              connection.connect()
              trust = ssl.create_default_context({{ if $caVolume }}cafile="/etc/corral-ca/ca.crt"{{ end }})
              connection.sock = trust.wrap_socket(connection.sock, server_hostname={{ include "corral.tlsName" . | quote }})
              {{- end }}
              connection.request("POST" if body else "GET", path, body, {"Authorization": f"Bearer {key}"})
              return connection.getresponse()

          def expect(status, key, path="/api/tags", body=None):
              reply = call(key, path, body)
              if reply.status != status:
                  sys.exit(f"{path} gave {reply.status}, not {status}: {reply.read(500)}")

          expect(401, "not-a-key")
          if key := os.environ.get("KEY", "").strip():
              expect(200, key)
              {{- if (.Values.ollama).enabled }}
              for model in json.loads({{ (include "corral.ollamaPool" . | fromJson).models | toJson | quote }}):
                  body = json.dumps({"model": model["name"]})
                  if call(key, "/api/show", body).status != 200:
                      expect(200, key, "/api/generate", body)  # whose error says why the pull fails
              {{- end }}
