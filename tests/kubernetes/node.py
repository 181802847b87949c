"""Helpers that start pods on the node and inspect their processes."""

import json
import sys
import urllib.request
from pathlib import Path

from tests.harness import CHECKOUT
from tests.monitoring import DEPLOY, pods
from tests.support.daemon import Scrape, wait_until

from .image import BUSYBOX

_TIMEOUT_SECONDS = 300  # Emulation is slow; a real node needs a few seconds.


def start_pod(cluster, name, *command, **spec):
    """Start a privileged pod, as agents are, that runs a command in the node's root file system."""
    container = {
        "name": "main",
        "image": BUSYBOX,
        "command": ["chroot", "/node", *map(str, command)],
        "env": [{"name": "PYTHONPATH", "value": f"{CHECKOUT}:{CHECKOUT}/daemon:{CHECKOUT}/skel"}],
        "securityContext": {"privileged": True},
        "volumeMounts": [{"name": "node", "mountPath": "/node"}],
    }
    spec |= {"containers": [container], "volumes": [{"name": "node", "hostPath": {"path": "/"}}]}
    spec |= {"terminationGracePeriodSeconds": 0, "restartPolicy": "Never"}
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
    cluster.run_kubectl("apply", "--filename=-", stdin=json.dumps(pod))
    cluster.run_kubectl(
        "wait", f"pod/{name}", "--for=condition=Ready", f"--timeout={_TIMEOUT_SECONDS}s"
    )


def start_workload(cluster, name, **spec):
    start_pod(cluster, name, sys.executable, Path(__file__).with_name("workloads.py"), name, **spec)
    assert wait_until(lambda: cluster.run_kubectl("logs", name), _TIMEOUT_SECONDS, 2) == "started\n"


def run_on_node(cluster, command):
    """Run a shell command on the node, through the pod that the cluster fixture starts."""
    return cluster.run_kubectl("exec", "shell", "--", "chroot", "/node", "sh", "-c", command)


class DaemonPod:
    """The bpfstat pod that results from applying the manifests of `overlay`."""

    def __init__(self, cluster, overlay):
        self._cluster = cluster
        cluster.run_kubectl("apply", "--kustomize", DEPLOY / "kubernetes" / overlay)
        self.wait_for_rollout()

    def wait_for_rollout(self):
        self.run_kubectl("rollout", "status", "daemonset/bpfstat", f"--timeout={_TIMEOUT_SECONDS}s")

    def run_kubectl(self, *arguments):
        return self._cluster.run_kubectl("--namespace=bpfstat", *arguments)

    def run(self, *arguments):
        """Return stdout and stderr of a bpfstat command in the pod."""
        shell = "sh", "-c", 'exec bpfstat "$@" 2>&1', "sh"
        return self.run_kubectl("exec", "daemonset/bpfstat", "--", *shell, *arguments)

    @property
    def log(self):
        return self.run_kubectl("logs", "daemonset/bpfstat")

    @property
    def status(self):
        (pod,) = self._cluster.get("--namespace=bpfstat", "pods")["items"]
        return pod["status"]

    def scrape(self):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        url = f"http://{self.status['podIP']}:{pods.get_ports()['metrics']}/metrics"
        with opener.open(url, timeout=60) as response:
            return Scrape(response.read().decode())

    def wait_until(self, name, **labels):
        """Scrape until a series with `name` and `labels` is above 0, and return that scrape."""

        def scrape_if_positive():
            scrape = self.scrape()
            return any(sample.value for sample in scrape.select(name, **labels)) and scrape

        try:
            return wait_until(scrape_if_positive, _TIMEOUT_SECONDS, 3)
        except AssertionError as error:
            raise AssertionError(f"no {labels} in {self.scrape().select(name)}") from error

    def read_cgroup_file(self, name):
        (container,) = self.status["containerStatuses"]
        scope = f"cri-containerd-{container['containerID'].removeprefix('containerd://')}.scope"
        return run_on_node(self._cluster, f"cat /sys/fs/cgroup/kubepods.slice/*/*/{scope}/{name}")

    def list_pids(self):
        return sorted(self.read_cgroup_file("cgroup.procs").split(), key=int)

    def read_process_statuses(self):
        """Return each process's /proc/PID/status and AppArmor profile, oldest first."""
        statuses = []
        for pid in self.list_pids():
            text = run_on_node(self._cluster, f"cd /proc/{pid}; cat status attr/apparmor/current")
            *lines, profile = text.splitlines()
            pairs = (line.split(":", 1) for line in lines)
            statuses.append({key: value.strip() for key, value in pairs} | {"AppArmor": profile})
        return statuses
