apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: bpfstat
  labels:
    app.kubernetes.io/name: bpfstat
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: bpfstat
  updateStrategy:
    rollingUpdate:
      maxUnavailable: 10%
  template:
    metadata:
      labels:
        app.kubernetes.io/name: bpfstat
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      containers:
        - name: bpfstat
          image: bpfstat
          args:
            - serve
            - --web.listen-address=:10435
            # The kubelet's probes then work with TLS, client certificates and passwords too.
            - --web.health-address=:10436
            # A network plugin loads copies of its programs for each pod.
            - --group-by=name
            # Without probes, these keep any node under 2,000 series.
            - --max-programs=95
            - --max-maps=30
          ports:
            - name: metrics
              containerPort: 10435
            - name: health
              containerPort: 10436
          startupProbe:
            httpGet: {path: /-/ready, port: health}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /-/ready, port: health}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /-/healthy, port: health}
            periodSeconds: 20
            timeoutSeconds: 5
          resources:
            # No CPU limit: being throttled while kernel statistics are on would overrun the budget.
            requests: {cpu: 20m, memory: 96Mi}
            limits: {memory: 512Mi}
          securityContext:
            # Container runtimes give added capabilities only to root.
            runAsUser: 0
            readOnlyRootFilesystem: true
            seccompProfile:
              type: RuntimeDefault
            capabilities:
              drop: [ALL]
              add:
                - SYS_ADMIN # list programs, and measure them
                - SYSLOG # read the code addresses that samples are matched to
                - PERFMON # CRI-O's seccomp profile refuses perf_event_open without it
                - IPC_LOCK # map perf rings beyond RLIMIT_MEMLOCK, which a pod cannot set
                - SETUID # run the exporter as another user
                - SETGID
                - KILL # kill an exporter that hangs
          volumeMounts:
            - {name: socket, mountPath: /run/bpfstat}
      volumes:
        - name: socket
          emptyDir: {medium: Memory, sizeLimit: 1Mi}
