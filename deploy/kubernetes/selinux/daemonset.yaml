apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: bpfstat
  namespace: bpfstat
spec:
  template:
    spec:
      serviceAccountName: bpfstat
      securityContext:
        # The default type, container_t, may not call bpf().
        seLinuxOptions: {type: spc_t}
