"""Slow tests of the packages, which `make test-packages` runs."""

from tests.support.servers import build_clean_root

# Debian 11 has a Python and a libbpf that are too old, 12 has what 0.1.0 needs, and 13 has neither.
_EXTRA_PACKAGES = {
    "bullseye": ("libbpf0", "python3-minimal"),
    "bookworm": ("libbpf1", "python3"),
    "trixie": (),
}
SUITES = list(_EXTRA_PACKAGES)


def build_root(suite):
    return build_clean_root(suite, "passwd", "rpm", "systemd", *_EXTRA_PACKAGES[suite])
