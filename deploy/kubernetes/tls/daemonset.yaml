apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: bpfstat
  namespace: bpfstat
spec:
  template:
    spec:
      containers:
        - name: bpfstat
          volumeMounts:
            - {name: web, mountPath: /etc/bpfstat/web, readOnly: true}
            - {name: tls, mountPath: /etc/bpfstat/tls, readOnly: true}
      volumes:
        - name: web
          configMap: {name: bpfstat-web}
        - name: tls
          secret: {secretName: bpfstat-tls, defaultMode: 0400}
