# The worker may run and watch jobs in its own namespace. The jobs get no token.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: sluice-worker
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: sluice-worker
rules:
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [create, delete, get, list, watch]
  - apiGroups: [""]
    resources: [events, pods, pods/log, pods/status]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: sluice-worker
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: sluice-worker }
subjects:
  - { kind: ServiceAccount, name: sluice-worker }
