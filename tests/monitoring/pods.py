"""The manifests as kustomize builds them, and a process confined like their pod."""

import os
import subprocess

import yaml

from tests.harness import kubectl

from . import DEPLOY


def build_resources(name):
    """Return the resources by kind. KUBECONFIG is empty, so no cluster is contacted."""
    command = [kubectl.ensure_binary(), "kustomize", DEPLOY / "kubernetes" / name]
    manifests = subprocess.check_output(command, env=os.environ | {"KUBECONFIG": os.devnull})
    return {resource["kind"]: resource for resource in yaml.safe_load_all(manifests)}


def get_container(name):
    """Read the container from directory `name` directly, since kubectl starts slowly in guests."""
    daemon_set = yaml.safe_load((DEPLOY / "kubernetes" / name / "daemonset.yaml").read_text())
    (container,) = daemon_set["spec"]["template"]["spec"]["containers"]
    return container


def get_ports():
    return {port["name"]: port["containerPort"] for port in get_container("base")["ports"]}


def get_arguments():
    """Return the arguments after `serve`, except addresses, since tests listen on loopback."""
    return [
        argument for argument in get_container("base")["args"][1:] if "-address=" not in argument
    ]


def build_confinement_prefix(name):
    """Return the argv prefix that applies the pod's capabilities and read-only mounts."""
    spec = get_container(name)
    capabilities = ",".join(f"+{c.lower()}" for c in spec["securityContext"]["capabilities"]["add"])
    paths = ["/", *(mount["mountPath"] for mount in spec["volumeMounts"] if mount.get("readOnly"))]
    mounts = "".join(
        f"mount -o remount,bind,ro {path} && " for path in paths if os.path.ismount(path)
    )
    shell = ["sh", "-c", f'{mounts}exec "$@"', "sh"]
    return [
        "unshare",
        "--mount",
        *shell,
        "setpriv",
        "--no-new-privs",
        f"--bounding-set=-all,{capabilities}",
    ]
