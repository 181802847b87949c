# OpenShift admits the pod only if its account may use the privileged SecurityContextConstraints.
# Other clusters have no such role, so there the binding grants nothing.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: bpfstat
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: bpfstat
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: system:openshift:scc:privileged
subjects:
  - {kind: ServiceAccount, name: bpfstat, namespace: bpfstat}
