"""QEMU 10 is unpacked with its own libraries.

Bookworm's 7.2 sometimes corrupts the x86 flags register, and the guest's kernel crashes.
"""

from . import debian
from .cache import ensure_cached

_PACKAGES = {"amd64": "qemu-system-x86", "arm64": "qemu-system-arm"}
_BINARIES = {"amd64": "qemu-system-x86_64", "arm64": "qemu-system-aarch64"}


def download_tree(arch):
    return ensure_cached(
        f"qemu-{arch}",
        lambda work_directory: debian.unpack_packages(
            work_directory, "trixie", "amd64", [_PACKAGES[arch]], "."
        ),
    )


def build_command(arch):
    """Return the command that starts the emulator for `arch`, which is amd64 or arm64."""
    usr = download_tree(arch) / "usr"
    libraries = usr / "lib/x86_64-linux-gnu"
    loader = [libraries / "ld-linux-x86-64.so.2", "--library-path", libraries]
    firmware = ["-L", usr / "share/qemu", "-L", usr / "share/seabios"]
    return [*loader, usr / "bin" / _BINARIES[arch], *firmware]
