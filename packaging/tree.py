"""Builds the installed file tree, for `make install`, the packages and the image."""

import os
import shutil
import tempfile
import tomllib
from pathlib import Path
from typing import Any

from install import DEFAULT_CONFIG, ENVIRONMENT, UNIT, run

CHECKOUT = Path(__file__).resolve().parents[1]
GLIBC = "2.28"  # the minimum version that the packages support
PINS = tomllib.loads((CHECKOUT / "packaging/pins.toml").read_text())
COPIES: dict[str, Path | str] = {
    "systemd/bpfstat.service": UNIT,
    "systemd/bpfstat.sysusers": "lib/sysusers.d/bpfstat.conf",
    "systemd/bpfstat.yml": DEFAULT_CONFIG,
    "LICENSE": "share/doc/bpfstat/copyright",
}


def read_project_metadata() -> Any:
    return tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]


def pip_install(tools_python: Path | str, python: Path, *arguments: Path | str) -> None:
    """Install for `python`, which has no pip of its own."""
    pip = (tools_python, "-m", "pip", "--quiet", "--disable-pip-version-check", "--python", python)
    quiet = ("--no-warn-script-location", "--root-user-action=ignore")
    run(*pip, "install", "--no-compile", *quiet, *arguments)


def populate_tree(tree: Path, tools_python: Path | str) -> None:
    """Add bpfstat and its files to a tree whose ENVIRONMENT holds a Python."""
    environment = tree / ENVIRONMENT
    python = environment / "bin/python"
    pip_install(tools_python, python, CHECKOUT)
    # These files contain build paths, which do not exist on the target.
    for pattern in ("bpfstat-*/direct_url.json", "*.dist-info/RECORD"):
        for path in environment.glob(f"lib/*/site-packages/{pattern}"):
            path.unlink()
    for path in environment.glob("bin/*"):
        if not path.name.startswith("python"):
            path.unlink()
    # The service cannot write byte code, and package managers change files' mtimes.
    compile_all = (python, "-IBm", "compileall", "-qq", "-j0", "--invalidation-mode=unchecked-hash")
    run(*compile_all, "-s", environment, "-x", "site-packages.*/tests/", environment / "lib")

    for source, name in COPIES.items():
        (tree / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(CHECKOUT / source, tree / name)
    with tempfile.TemporaryDirectory() as libraries:
        generators = read_project_metadata()["optional-dependencies"]["manuals"]
        pip_install(tools_python, python, "--target", libraries, *generators)
        script = CHECKOUT / "packaging/manuals.py"
        run(python, "-B", script, tree / "share", env=os.environ | {"PYTHONPATH": libraries})
