# Applies the deployments and watches the inbox. It starts over until the worker has made the work pool.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sluice-watcher
spec:
  replicas: 1
  selector:
    matchLabels: { app: sluice-watcher }
  template:
    metadata:
      labels: { app: sluice-watcher }
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: watcher
          image: sluice
          args: [sluice, serve, --no-worker]
          envFrom:
            - configMapRef: { name: sluice }
            - secretRef: { name: sluice }
          resources:
            requests: { cpu: 100m, memory: 512Mi }
            limits: { memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
