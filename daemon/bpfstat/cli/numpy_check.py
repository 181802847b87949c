"""Refuses to import NumPy where that would kill the process without a message."""

import sys
lazy import signal
lazy import subprocess

from ..errors import UserError

# This file lists the CPU's features by the kernel's numbers. Unlike /proc/cpuinfo, reading it
# interrupts no other CPU.
_MODALIAS = "/sys/devices/system/cpu/modalias"
_X86_64_V2 = {"0089", "0093", "0094", "0097"}  # SSSE3, SSE4.1, SSE4.2 and POPCNT
_MESSAGE = f"""\
the installed NumPy needs x86-64-v2, which this CPU lacks. Install bpfstat's .deb, .rpm or tarball,
or give the virtual machine a newer CPU model, or compile NumPy, which takes g++ and some minutes:
    {sys.executable} -m pip install --force-reinstall --no-cache-dir --no-binary=numpy \
-Csetup-args=-Dcpu-baseline=none -Csetup-args=-Dcpu-dispatch=none numpy"""


class NumpyCheck:
    """A finder for sys.meta_path, so that only commands that import NumPy are checked."""

    @staticmethod
    def find_spec(name: str, *_: object) -> None:
        if name == "numpy" and _lacks_x86_64_v2() and _does_import_crash():
            raise UserError(_MESSAGE)


def _lacks_x86_64_v2() -> bool:
    try:
        with open(_MODALIAS, "rb") as file:
            features = file.read().decode().strip().split(",")
    except OSError:
        return False
    return features[0] == "cpu:type:x86" and not _X86_64_V2.issubset(features)


def _does_import_crash() -> bool:
    """Import it in a subprocess, since the same version may be compiled for older CPUs."""
    result = subprocess.run([sys.executable, "-BPc", "import numpy"], capture_output=True)
    return result.returncode == -signal.SIGILL
