# ../base, with the privileges needed for the labels `owner`, `attached_to` and `cgroup`.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../base
patches:
  - path: daemonset.yaml
