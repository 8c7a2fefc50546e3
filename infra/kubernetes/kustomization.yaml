# A Kubernetes work pool for an existing Prefect server and store. Set the addresses below, and the image here
# and in work-pool.json. The Secret `sluice` is yours to make: see docs/operations.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: sluice
resources: [rbac.yaml, worker.yaml, watcher.yaml]
images:
  - { name: sluice, newName: sluice, newTag: cpu }
generatorOptions:
  disableNameSuffixHash: true # The jobs, which Kustomize does not see, name the ConfigMap.
configMapGenerator:
  - name: sluice
    literals:
      - PREFECT_API_URL=http://prefect-server.prefect:4200/api
      - SLUICE_STORE=s3://sluice
      - DO_NOT_TRACK=1
  - name: sluice-work-pool
    files: [work-pool.json]
