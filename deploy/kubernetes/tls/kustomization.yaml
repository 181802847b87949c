# ../labels, with the metrics on HTTPS. It needs the Secret bpfstat-tls, with tls.key,
# a tls.crt for the name bpfstat, and the ca.crt that has signed it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: bpfstat
resources:
  - ../labels
configMapGenerator:
  - name: bpfstat-web
    files: [web.yml]
patches:
  - path: daemonset.yaml
  - target: {kind: DaemonSet}
    patch: |
      - op: add
        path: /spec/template/spec/containers/0/args/-
        value: --web.config.file=/etc/bpfstat/web/web.yml
  - target: {kind: PodMonitor}
    patch: |
      - op: add
        path: /spec/podMetricsEndpoints/0/scheme
        value: https
      - op: add
        path: /spec/podMetricsEndpoints/0/tlsConfig
        value:
          serverName: bpfstat
          ca: {secret: {name: bpfstat-tls, key: ca.crt}}
