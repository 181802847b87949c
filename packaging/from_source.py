"""Implements `make install`: the tree has a virtual environment of the host's Python."""

import os
import re
import sys
import tempfile
from pathlib import Path

import install
import tree

# The unit hides these directories from the service.
HIDDEN_DIRECTORIES = ("/home", "/root", "/run/user", "/tmp", "/var/tmp")


def is_hidden(path: Path) -> bool:
    return any(path.resolve().is_relative_to(directory) for directory in HIDDEN_DIRECTORIES)


with install.exit_on_error("install"), tempfile.TemporaryDirectory() as name:
    layout = install.Layout(os.environ)
    install.check_layout(layout)
    if is_hidden(Path(sys.base_prefix)) and not is_hidden(layout.prefix):
        sys.exit(
            f"The service could not read the Python in {sys.base_prefix}. Name one under /usr or "
            "/opt with PYTHON=..., or run `make packages`, whose packages bundle Python."
        )
    print("Building bpfstat and its Python environment", flush=True)
    tools, build_tree = Path(name, "tools"), Path(name, "tree")
    install.run(sys.executable, "-m", "venv", tools)
    install.run(sys.executable, "-m", "venv", "--without-pip", build_tree / install.ENVIRONMENT)
    venv_config = build_tree / install.ENVIRONMENT / "pyvenv.cfg"
    venv_config.write_text(re.sub(r"(?m)^command = .*\n", "", venv_config.read_text()))
    tree.populate_tree(build_tree, tools / "bin/python")
    install.install(build_tree, layout, os.environ.get("SELECT", ""))
