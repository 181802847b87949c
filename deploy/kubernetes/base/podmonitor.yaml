apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: bpfstat
  labels:
    app.kubernetes.io/name: bpfstat
spec:
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels:
      app.kubernetes.io/name: bpfstat
  podMetricsEndpoints:
    - port: metrics
      interval: 30s
      relabelings:
        # The metrics describe the node, so the series should outlive a pod.
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_node_name]
          targetLabel: instance
        - action: labeldrop
          regex: pod|container
