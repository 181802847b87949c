apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: bpfstat
  namespace: bpfstat
spec:
  template:
    metadata:
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "10435"
