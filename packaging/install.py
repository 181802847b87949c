"""Usage: install.py install|uninstall. docs/install.md describes the variables.

Installing copies a tree that tree.py built. In the tarball, the tree is this file's directory.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

SCRIPT_DIR = Path(__file__).resolve().parent
ENVIRONMENT = Path("lib/bpfstat")
COMMAND = Path("bin/bpfstat")
UNIT = Path("lib/systemd/system/bpfstat.service")
DEFAULT_CONFIG = Path("share/bpfstat/bpfstat.yml")
# The files and directories that an installation has created outside ENVIRONMENT.
FILE_LIST = ENVIRONMENT / "installed-files"
DIRECTORY_LIST = ENVIRONMENT / "installed-folders"
# -S shortens start-up, but omits site-packages from sys.path.
LAUNCHER = """\
#!{python} -IBS
import sys

sys.path.append("{packages}")

from bpfstat.cli.main import main

sys.exit(main())
"""


class Layout:
    """The paths of an installation. Only `get_staged_path` includes DESTDIR."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        self._destdir = Path(variables.get("DESTDIR") or "/").absolute()
        self.prefix = _read_path(variables, "PREFIX", "/usr/local")
        self.is_standard = self.prefix in (Path("/usr"), Path("/usr/local"))
        self.is_live = self._destdir == Path("/")
        etc = "/etc" if self.is_standard else self.prefix / "etc"
        self.config = _read_path(variables, "SYSCONFDIR", etc) / "bpfstat/bpfstat.yml"

    def get_staged_path(self, path: Path | str) -> Path:
        """Return where to write a path, which is absolute or relative to the prefix."""
        return self._destdir / (self.prefix / path).relative_to("/")


def check_layout(layout: Layout) -> None:
    environment = layout.get_staged_path(ENVIRONMENT)
    if environment.exists() and not layout.get_staged_path(FILE_LIST).exists():
        remedy = "remove bpfstat's package if that is installed, or choose another PREFIX"
        sys.exit(f"{environment} was not made by this installer; {remedy}.")
    for target in (ENVIRONMENT, layout.config):
        _require_writable(layout.get_staged_path(target).parent)


def install(tree: Path, layout: Layout, select: str) -> None:
    check_layout(layout)
    # Verify that the new bpfstat runs before the old installation is modified.
    options = [f"--bpf-prog={select}"] if select else []
    run(tree / ENVIRONMENT / "bin/python", "-IBm", "bpfstat", "serve", "--check-config", *options)
    copy_tree(tree, layout)
    config = layout.get_staged_path(layout.config)
    if not config.exists():
        selectors = json.dumps([item.strip() for item in select.split(",")] if select else [])
        text = (tree / DEFAULT_CONFIG).read_text()
        config.parent.mkdir(parents=True, exist_ok=True)
        config.write_text(text.replace("\nselect: []", f"\nselect: {selectors}"))
    elif select:
        print(f"Kept {config}, so SELECT had no effect: edit `select` there.")
    _run_hook(layout, "after_install")
    print(f"Installed {layout.get_staged_path(COMMAND)}. The settings are in {config}.")
    if layout.is_live:
        unit = "bpfstat" if layout.is_standard else layout.prefix / UNIT
        print(f"To run it now and at each boot: systemctl enable --now {unit}")


def copy_tree(tree: Path, layout: Layout) -> None:
    """Replace any earlier installation by `tree`, and set the prefix in the unit and launcher."""
    paths = (path.relative_to(tree) for top in ("lib", "share") for path in (tree / top).rglob("*"))
    outside = (name for name in paths if not name.is_relative_to(ENVIRONMENT))
    files = sorted([COMMAND, *(name for name in outside if (tree / name).is_file())])
    directories = {directory for name in files for directory in name.parents}
    previous = _read_listing(layout, DIRECTORY_LIST)
    owned_directories = sorted(
        name
        for name in directories
        if layout.get_staged_path(name) in previous or not layout.get_staged_path(name).exists()
    )

    # A running service imports from the old environment, so keep it until the copy is complete.
    staging = layout.get_staged_path(f"{ENVIRONMENT}.new")
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        # A move would keep the tree's owner and SELinux labels.
        run("cp", "-RP", f"{tree / ENVIRONMENT}/.", staging)
        for listing, names in ((FILE_LIST, files), (DIRECTORY_LIST, owned_directories)):
            (staging / listing.name).write_text("".join(f"{name}\n" for name in names))
        run("chmod", "-R", "a+rX", staging)
        _remove_files(layout)
        staging.rename(layout.get_staged_path(ENVIRONMENT))
    finally:
        shutil.rmtree(staging, ignore_errors=True)

    substitutions = {
        "/usr/local/bin/bpfstat": layout.prefix / COMMAND,
        "/etc/bpfstat/bpfstat.yml": layout.config,
    }
    unit = (tree / UNIT).read_text()
    (packages,) = (tree / ENVIRONMENT).glob("lib/python*/site-packages")
    generated = {
        UNIT: re.sub("|".join(substitutions), lambda match: str(substitutions[match[0]]), unit),
        COMMAND: LAUNCHER.format(
            python=layout.prefix / ENVIRONMENT / "bin/python",
            packages=layout.prefix / packages.relative_to(tree),
        ),
    }
    for name in files:
        target = layout.get_staged_path(name)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)  # Writing would follow a link.
        target.write_bytes(
            generated[name].encode() if name in generated else (tree / name).read_bytes()
        )
    layout.get_staged_path(COMMAND).chmod(0o755)


def uninstall(layout: Layout) -> None:
    if not layout.get_staged_path(FILE_LIST).exists():
        print(f"This installer has installed nothing in {layout.get_staged_path(ENVIRONMENT)}.")
        return
    _require_writable(layout.get_staged_path(ENVIRONMENT))
    _run_hook(layout, "before_remove")
    _remove_files(layout)
    _run_hook(layout, "after_remove")
    print(f"Removed bpfstat. The settings stay in {layout.get_staged_path(layout.config.parent)}.")


def run(*command: str | Path, **options: Any) -> None:
    if subprocess.run(command, stdout=subprocess.DEVNULL, **options).returncode:
        sys.exit("Aborted; see the error above.")


@contextmanager
def exit_on_error(action: str) -> Iterator[None]:
    os.umask(0o022)  # The service's user must be able to read everything.
    try:
        yield
    except OSError as error:
        sys.exit(f"Cannot {action} bpfstat: {error}")


def _remove_files(layout: Layout) -> None:
    files, directories = (_read_listing(layout, listing) for listing in (FILE_LIST, DIRECTORY_LIST))
    for file in files:
        file.unlink(missing_ok=True)
    with suppress(FileNotFoundError):
        shutil.rmtree(layout.get_staged_path(ENVIRONMENT))
    for directory in reversed(directories):
        with suppress(OSError):  # Other software may have added files.
            directory.rmdir()


def _read_listing(layout: Layout, listing: Path) -> list[Path]:
    path = layout.get_staged_path(listing)
    names = path.read_text().splitlines() if path.exists() else []
    return [layout.get_staged_path(name) for name in names]


def _run_hook(layout: Layout, name: str) -> None:
    if layout.is_live and os.geteuid() == 0:
        variables = os.environ | {"prefix": str(layout.prefix)}
        run("sh", "-c", f'. "$0" && {name}', SCRIPT_DIR / "hooks.sh", env=variables)


def _read_path(variables: Mapping[str, str], name: str, default: Path | str) -> Path:
    """Read a path that needs no quoting, since it goes into the unit and into a #! line."""
    text = variables.get(name) or str(default)
    if not re.fullmatch(r"/[\w.+@/-]*", text):
        sys.exit(f"{name}={text} cannot be used: give an absolute path without spaces or quotes.")
    return Path(os.path.normpath(text))


def _require_writable(directory: Path) -> None:
    nearest = next(path for path in (directory, *directory.parents) if path.exists())
    if not os.access(nearest, os.W_OK):
        sys.exit(f"Cannot write to {nearest}: use sudo, or choose another PREFIX or DESTDIR.")


if __name__ == "__main__":
    if sys.argv[1:] not in (["install"], ["uninstall"]):
        sys.exit("No arguments are allowed; set PREFIX, SYSCONFDIR, DESTDIR or SELECT.")
    with exit_on_error(sys.argv[1]):
        if sys.argv[1] == "install":
            install(SCRIPT_DIR, Layout(os.environ), os.environ.get("SELECT", ""))
        else:
            uninstall(Layout(os.environ))
