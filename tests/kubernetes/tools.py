"""Fetches the cluster's binaries into the cache, without installing them."""

import os
import shutil
from pathlib import Path

from tests.harness import HarnessError, debian
from tests.harness.cache import ensure_cached, run_command

VERSION = "1.34.3"


def fetch_kubernetes():
    """Return the directory of kubectl, the kubelet and the control plane, which Debian lacks."""
    if bin_directory := os.environ.get("KUBERNETES_BIN"):
        return Path(bin_directory).resolve()
    return ensure_cached(f"kubernetes-{VERSION}", _fetch_from_conda_forge)


def fetch_etcd():
    return _unpack_packages("etcd", "trixie", "etcd-server") / "usr/bin/etcd"


def fetch_prometheus():
    """Return trixie's binary, since bookworm's is built without Kubernetes service discovery."""
    return _unpack_packages("prometheus-trixie", "trixie", "prometheus") / "usr/bin/prometheus"


def fetch_node_packages():
    """Return the packages of the node. Trixie's runc and AppArmor need a newer C library."""
    return [
        _unpack_packages("containerd", "trixie", "containerd", "containernetworking-plugins"),
        _unpack_packages("runc", "bookworm", "runc", "apparmor"),
    ]


def _unpack_packages(name, suite, *packages):
    return ensure_cached(
        name,
        lambda work_directory: debian.unpack_packages(work_directory, suite, "amd64", packages),
    )


def _fetch_from_conda_forge(work_directory):
    client = next(filter(shutil.which, ("micromamba", "mamba", "conda")), None)
    if not client:
        raise HarnessError(
            "Kubernetes comes from conda-forge: install micromamba, mamba or conda, or set "
            "KUBERNETES_BIN to the directory server/bin of a Kubernetes release."
        )
    packages = (f"kubernetes-{part}={VERSION}" for part in ("server", "client"))
    channel = "--override-channels", "--channel=conda-forge"
    run_command(
        client, "create", "--yes", "--prefix", work_directory / "prefix", *channel, *packages
    )
    return work_directory / "prefix/bin"
