"""Runs bpfstat without privileges or without libbpf."""

import grp
import subprocess
import sys

# CAP_DAC_OVERRIDE keeps the checkout readable at any path.
NOBODY = [
    *("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"),
    *("--inh-caps=+dac_override", "--ambient-caps=+dac_override"),
]
GROUP = "users"  # Every distribution has it.
_WITHOUT_LIBBPF_SCRIPT = """
import runpy, bpfskel.native
bpfskel.native.LIBBPF = "libbpf.so.missing"
runpy.run_module("bpfstat", run_name="__main__")
"""


def build_user_prefix(uid, group=GROUP, capability="dac_read_search"):
    """Return the argv prefix that runs a command as `uid`, with read access to the checkout."""
    groups = f"--groups={grp.getgrnam(group).gr_gid}" if group else "--clear-groups"
    capabilities = (f"--{kind}-caps=+{capability}" for kind in ("inh", "ambient"))
    return ["setpriv", f"--reuid={uid}", f"--regid={uid}", groups, *capabilities]


def run_bpfstat_as(prefix, *arguments, libbpf=True):
    program = ("-m", "bpfstat") if libbpf else ("-c", _WITHOUT_LIBBPF_SCRIPT)
    command = [*prefix, sys.executable, *program, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=150)
