apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: bpfstat
  namespace: bpfstat
spec:
  template:
    metadata:
      annotations:
        # Before 1.30, Kubernetes supports only this form of appArmorProfile.
        container.apparmor.security.beta.kubernetes.io/bpfstat: unconfined
    spec:
      hostPID: true # the processes that hold programs
      hostNetwork: true # the devices that they are attached to; it opens the ports on the node
      containers:
        - name: bpfstat
          securityContext:
            # A runtime's default profile forbids reading the descriptors of processes outside it.
            appArmorProfile: {type: Unconfined}
            capabilities:
              add:
                - SYS_ADMIN
                - SYSLOG
                - PERFMON
                - IPC_LOCK
                - SETUID
                - SETGID
                - KILL
                - SYS_PTRACE # inspect other processes' descriptors
                - DAC_OVERRIDE # open other users' descriptor lists and pins
                - NET_ADMIN # query the programs on cgroups, tcx and netkit
          volumeMounts:
            - {name: pins, mountPath: /sys/fs/bpf, readOnly: true}
            - {name: cgroups, mountPath: /sys/fs/cgroup, readOnly: true}
            - {name: pod-names, mountPath: /var/log/pods, readOnly: true}
      volumes:
        - name: pod-names
          hostPath: {path: /var/log/pods, type: Directory}
        - name: pins
          hostPath: {path: /sys/fs/bpf, type: Directory}
        - name: cgroups
          hostPath: {path: /sys/fs/cgroup, type: Directory}
