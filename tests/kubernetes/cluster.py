"""A cluster with its control plane on the host and one node in a guest.

Both are in a private network namespace, which this thread and its children join.
"""

import json
import secrets
import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from bpfskel.attached import enter_network_namespace
from tests.harness import machine
from tests.harness.cache import run_command
from tests.harness.guests import GUESTS
from tests.support.daemon import wait_until
from tests.support.targets import run_shell

from . import tools

# node.sh has the same addresses.
HOST, NODE, PODS = "192.0.2.1", "192.0.2.2", "198.51.100.0/24"
_GUEST = replace(GUESTS["6.12"], cpus=2, offline=0, systemd=True, memory=4096, tap="node")


class Cluster:
    def __init__(self, directory):
        self.kubeconfig = directory / "kubeconfig"
        self._command = [tools.fetch_kubernetes() / "kubectl", f"--kubeconfig={self.kubeconfig}"]
        self._command.append(f"--cache-dir={directory}/kubectl")

    def run(self, *arguments, stdin=None):
        command = [*self._command, *arguments]
        return subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=600)

    def run_kubectl(self, *arguments, stdin=None):
        result = self.run(*arguments, stdin=stdin)
        assert result.returncode == 0, f"kubectl {arguments}: {result.stdout}{result.stderr}"
        return result.stdout

    def get(self, *arguments):
        return json.loads(self.run_kubectl("get", "--output=json", *arguments))


@contextmanager
def start_cluster(directory):
    """Yield a cluster whose node is ready, and has the images `directory/*.tar`."""
    tools.fetch_prometheus()  # Nothing can be fetched from the private network.
    cluster, trees, etcd = Cluster(directory), tools.fetch_node_packages(), tools.fetch_etcd()
    with ExitStack() as stack:
        stack.enter_context(_enter_private_network())
        for command in _iter_control_plane_commands(directory, etcd, _write_credentials(directory)):
            log = stack.enter_context(open(directory / f"{Path(command[0]).name}.log", "w"))
            argv = ["setpriv", "--pdeathsig", "KILL", *command]
            server = stack.enter_context(subprocess.Popen(argv, cwd=directory, stderr=log))
            stack.callback(server.kill)
            if command[0] != etcd:
                wait_until(lambda: not cluster.run("get", "--raw=/readyz").returncode, 120, 1)
        script = Path(__file__).with_name("node.sh")
        command = ["sh", script, directory, tools.fetch_kubernetes() / "kubelet", *trees]
        node = stack.enter_context(machine.boot_guest(_GUEST, command))
        stack.callback(lambda: (directory / "node.log").write_text(node.read("output")))

        def list_nodes():
            assert node.poll_running(), node.read_log_tail()
            return cluster.get("nodes")["items"]

        wait_until(list_nodes, 600, 2)
        cluster.run_kubectl("wait", "node/node", "--for=condition=Ready", "--timeout=5m")
        yield cluster
        assert not machine.has_kernel_error(node.read("console")), node.read_log_tail()


@contextmanager
def _enter_private_network():
    command = ["unshare", "--net", "sh", "-c", "echo; cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with enter_network_namespace(f"/proc/{holder.pid}/ns/net"):
            run_shell(f"""set -e
                ip link set lo up
                ip tuntap add {_GUEST.tap} mode tap
                ip address add {HOST}/24 dev {_GUEST.tap}
                ip link set {_GUEST.tap} up
                ip route add {PODS} via {NODE}
            """)
            yield


def _write_credentials(directory):
    """Create the admin user that every component uses, and return the --kubeconfig flag."""
    token = secrets.token_hex()
    (directory / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    run_command("openssl", "genrsa", "-out", directory / "accounts.key")
    server = {
        "server": f"https://{HOST}:6443",
        "certificate-authority": f"{directory}/apiserver.crt",
    }
    config = {
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "admin", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
        "current-context": "test",
    }
    (directory / "kubeconfig").write_text(json.dumps(config))
    return f"--kubeconfig={directory}/kubeconfig"


def _iter_control_plane_commands(directory, etcd, kubeconfig):
    bin_directory = tools.fetch_kubernetes()
    client_flags = kubeconfig, "--leader-elect=false", "--secure-port=0"
    yield [etcd, "--data-dir=etcd", "--unsafe-no-fsync"]
    yield [
        bin_directory / "kube-apiserver",
        *("--etcd-servers=http://127.0.0.1:2379", "--service-cluster-ip-range=203.0.113.0/24"),
        *(f"--advertise-address={HOST}", f"--cert-dir={directory}", "--token-auth-file=tokens.csv"),
        *("--authorization-mode=RBAC", "--allow-privileged"),
        "--kubelet-preferred-address-types=InternalIP",
        "--service-account-issuer=test",
        "--service-account-key-file=accounts.key",
        "--service-account-signing-key-file=accounts.key",
    ]
    yield [bin_directory / "kube-controller-manager", *client_flags]
    yield [bin_directory / "kube-scheduler", *client_flags]
