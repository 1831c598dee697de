---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: corral-operator
  namespace: "upgraded"
  labels:
    app.kubernetes.io/name: corral
    app.kubernetes.io/component: operator
    app.kubernetes.io/instance: "corral"
    app.kubernetes.io/version: "0.1.0"
    app.kubernetes.io/managed-by: Helm
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: corral-operator
  namespace: "upgraded"
  labels:
    app.kubernetes.io/name: corral
    app.kubernetes.io/component: operator
    app.kubernetes.io/instance: "corral"
    app.kubernetes.io/version: "0.1.0"
    app.kubernetes.io/managed-by: Helm
rules:
  - apiGroups: [corral.dev]
    resources: [ollamaendpoints, modelroutes]
    verbs: [get, list, watch]
  - apiGroups: [corral.dev]
    resources: [ollamaendpoints/status, modelroutes/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, list, watch, create, update]
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, create, update]
  - apiGroups: [""]
    resources: [pods, services]
    verbs: [get, list, watch]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: corral-operator
  namespace: "upgraded"
  labels:
    app.kubernetes.io/name: corral
    app.kubernetes.io/component: operator
    app.kubernetes.io/instance: "corral"
    app.kubernetes.io/version: "0.1.0"
    app.kubernetes.io/managed-by: Helm
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: corral-operator}
subjects:
  - {kind: ServiceAccount, name: corral-operator, namespace: "upgraded"}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: corral-operator
  namespace: "upgraded"
  labels:
    app.kubernetes.io/name: corral
    app.kubernetes.io/component: operator
    app.kubernetes.io/instance: "corral"
    app.kubernetes.io/version: "0.1.0"
    app.kubernetes.io/managed-by: Helm
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels:
      app.kubernetes.io/name: corral
      app.kubernetes.io/component: operator
  template:
    metadata:
      labels:
        app.kubernetes.io/component: operator
        app.kubernetes.io/instance: corral
        app.kubernetes.io/managed-by: Helm
        app.kubernetes.io/name: corral
        app.kubernetes.io/version: 0.1.0
      annotations:
        prometheus.io/path: /metrics
        prometheus.io/port: "2332"
        prometheus.io/scrape: "true"
    spec:
      enableServiceLinks: false
      securityContext:
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - labelSelector:
            matchLabels:
              app.kubernetes.io/component: operator
              app.kubernetes.io/name: corral
          maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
      serviceAccountName: corral-operator
      containers:
        - name: operator
          image: "localhost/corral:0.1.0"
          imagePullPolicy: IfNotPresent
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop:
              - ALL
            readOnlyRootFilesystem: true
          resources:
            requests:
              cpu: 50m
              memory: 160Mi
          startupProbe:
            httpGet: {path: /livez, port: metrics}
            periodSeconds: 1
            timeoutSeconds: 3
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 3
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /livez, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          command: [corral-operator]
          args:
            - --namespace=upgraded
            - --metrics-host=0.0.0.0
            - --valkey-secret=corral-valkey
          env:
            - name: POD_ID
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
          ports:
            - {name: metrics, containerPort: 2332}
          volumeMounts:
            - {name: scratch, mountPath: /tmp}
      volumes:
        - name: scratch
          emptyDir: {medium: Memory, sizeLimit: 16Mi}
