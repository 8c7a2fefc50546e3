# Prefect's Kubernetes worker. It makes the work pool from work-pool.json, and a Job for each run.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sluice-worker
spec:
  replicas: 1
  selector:
    matchLabels: { app: sluice-worker }
  template:
    metadata:
      labels: { app: sluice-worker }
    spec:
      serviceAccountName: sluice-worker
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: worker
          image: prefecthq/prefect:3.10.0-python3.12-kubernetes
          args:
            - prefect
            - worker
            - start
            - --pool=sluice
            - --type=kubernetes
            - --install-policy=never
            - --base-job-template=/etc/sluice/work-pool.json
            - --limit=4
          envFrom:
            - configMapRef: { name: sluice }
          env:
            - { name: PREFECT_HOME, value: /tmp/prefect }
            - { name: PREFECT_WORKER_QUERY_SECONDS, value: "2" }
            - { name: PREFECT_INTEGRATIONS_KUBERNETES_OBSERVER_NAMESPACES, value: sluice }
            - { name: PREFECT_INTEGRATIONS_KUBERNETES_CLUSTER_UID, value: sluice }
            # Jobs then name the Secret, in place of holding the password in their manifests.
            - { name: PREFECT_INTEGRATIONS_KUBERNETES_WORKER_API_AUTH_STRING_SECRET_NAME, value: sluice }
            - name: PREFECT_INTEGRATIONS_KUBERNETES_WORKER_API_AUTH_STRING_SECRET_KEY
              value: PREFECT_API_AUTH_STRING
            - name: PREFECT_API_AUTH_STRING
              valueFrom:
                secretKeyRef: { name: sluice, key: PREFECT_API_AUTH_STRING }
          resources:
            requests: { cpu: 100m, memory: 512Mi }
            limits: { memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: work-pool, mountPath: /etc/sluice, readOnly: true }
      volumes:
        - name: work-pool
          configMap: { name: sluice-work-pool }
