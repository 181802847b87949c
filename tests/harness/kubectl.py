"""The kubectl that builds the manifests. Debian 12's is too old to read them."""

from . import debian
from .cache import ensure_cached


def ensure_binary():
    tree = ensure_cached(
        "kubectl",
        lambda work_directory: debian.unpack_packages(
            work_directory, "trixie", "amd64", ["kubectl"]
        ),
    )
    return tree / "usr/bin/kubectl"
