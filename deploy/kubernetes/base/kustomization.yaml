apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: bpfstat
resources:
  - namespace.yaml
  - daemonset.yaml
  - podmonitor.yaml
images:
  # No image is published. Build the Containerfile, push it, and put its name here.
  - name: bpfstat
    newName: localhost/bpfstat
    newTag: 0.2.0
