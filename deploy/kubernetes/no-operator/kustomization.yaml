# ../labels, for a cluster without the Prometheus operator.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../labels
patches:
  - path: daemonset.yaml
  - path: podmonitor.yaml
