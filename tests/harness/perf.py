"""Builds a perf with `stat -b` and `ftrace latency -b`, which Debian's lacks."""

import os

from . import debian
from .cache import ensure_cached, run_command

_SOURCES = ("tools", "scripts", "include", "kernel", "lib", "arch/x86", "arch/arm64", "Makefile")
_DISABLED_FEATURES = (
    "AUXTRACE", "DEMANGLE", "DWARF", "JEVENTS", "JVMTI", "LIBCRYPTO", "LIBLLVM", "LIBPERL",
    "LIBPYTHON", "LIBUNWIND", "SHELLCHECK", "SLANG",
)  # fmt: skip


def ensure_binary():
    """Build perf on first use. After that, the amd64 guests can call this too."""
    return ensure_cached("perf", _build_perf)


def _build_perf(work_directory):
    tree = debian.unpack_packages(work_directory, "bookworm", "amd64", ["linux-source-6.12"])
    run_command(
        *("tar", "-xf", tree / "usr/src/linux-source-6.12.tar.xz", "--strip-components=1"),
        *("--wildcards", "--no-wildcards-match-slash", *(f"*/{part}" for part in _SOURCES)),
        cwd=tree,
    )
    run_command(
        *("env", "-u", "MAKEFLAGS", "-u", "PYTHON"),  # ours mean something else to perf's build
        *("make", "-C", tree / "tools/perf", f"-j{os.cpu_count()}"),
        *("BUILD_BPF_SKEL=1", "WERROR=0", *(f"NO_{name}=1" for name in _DISABLED_FEATURES), "perf"),
    )
    return tree / "tools/perf/perf"
