"""The environment that a test requires, and the guest that this process runs in."""

import os

CURRENT_GUEST = os.environ.get("BPFSTAT_GUEST")  # None on the host

ENVIRONMENTS = ("unit", "guest", "host")


def get_environment(node):
    path_parts = node.path.relative_to(node.config.rootpath).parts
    return next((part for part in path_parts if part in ENVIRONMENTS), "unit")
