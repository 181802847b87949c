# ../labels, for nodes that enforce SELinux, OpenShift's among them.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: bpfstat
resources:
  - ../labels
  - openshift.yaml
patches:
  - path: daemonset.yaml
