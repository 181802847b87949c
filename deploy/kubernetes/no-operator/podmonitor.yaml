apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: bpfstat
  namespace: bpfstat
$patch: delete
