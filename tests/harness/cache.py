"""The cache keeps downloads and builds between runs."""

import fcntl
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from . import HarnessError

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "bpf-guest"


def ensure_cached(name, build):
    """Return the entry `name`. If absent, it is moved from `build(work_directory)`."""
    entry = CACHE / name
    if entry.exists():
        return entry
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / f".{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not entry.exists():
            sys.stderr.write(f"Preparing {entry}\n")
            with tempfile.TemporaryDirectory(dir=CACHE, prefix=".scratch-") as work_directory:
                build(Path(work_directory)).rename(entry)
    return entry


def run_command(*command, cwd=None):
    argv = [str(argument) for argument in command]
    environment = os.environ | {"LC_ALL": "C"}
    result = subprocess.run(argv, cwd=cwd, env=environment, capture_output=True, text=True)
    if result.returncode:
        raise HarnessError(f"{shlex.join(argv)} failed:\n{(result.stdout + result.stderr)[-3000:]}")
    return result.stdout
