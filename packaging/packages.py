"""Usage: packages.py DIRECTORY [deb|rpm|tar]...

Add bpfstat to DIRECTORY/runtime to make DIRECTORY/tree, and write that to dist/ in each format.
"""

import os
import platform
import runpy
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from string import Template

import install
import tree
from install import SCRIPT_DIR, run

DIST = tree.CHECKOUT / "dist"
VERSION = runpy.run_path(f"{tree.CHECKOUT}/daemon/bpfstat/__init__.py")["__version__"]
# An installed launcher has Python's path in its #! line. The tarball's scripts compute it.
RELOCATABLE = """\
#!/bin/sh
top=$(dirname "$(readlink -f "$0")"){up}
exec "$top/{python}" -IB {arguments} "$@"
"""
TARBALL_SCRIPTS = {
    "bin/bpfstat": ("/..", "-m bpfstat"),
    "install": ("", '"$top/install.py" install'),
    "uninstall": ("", '"$top/install.py" uninstall'),
}
# rpm refuses a second owner of these, since the package `filesystem` gives some another mode.
SYSTEM_DIRECTORIES = ("", "bin", "lib", "share", "share/doc", "share/man", "share/man/man1")


def build_tree(directory: Path) -> None:
    root = directory / "tree"
    shutil.copytree(directory / "runtime", root, symlinks=True)
    tree.populate_tree(root, sys.executable)
    expected = _list_wheels(directory / "runtime") | {f"bpfstat-{VERSION}"}
    if unpinned := _list_wheels(root) - expected:
        sys.exit(f"pyproject.toml requires {', '.join(sorted(unpinned))}: revise pins.toml.")
    for name in ("install.py", "hooks.sh"):
        shutil.copyfile(SCRIPT_DIR / name, root / name)
    (root / "bin").mkdir()
    python = install.ENVIRONMENT / "bin/python"
    for name, (up, arguments) in TARBALL_SCRIPTS.items():
        _write_script(root / name, RELOCATABLE.format(up=up, python=python, arguments=arguments))
    run("chmod", "-R", "u=rwX,go=rX", root)


def build_tar(directory: Path) -> Path:
    name = f"bpfstat-{VERSION}-linux-{platform.machine()}"
    target = DIST / f"{name}.tar.gz"
    mtime = f"--mtime=@{_get_time()}"
    options = ("--sort=name", "--owner=0", "--group=0", "--numeric-owner", mtime)
    run("tar", "-czf", target, *options, f"--transform=s/^tree/{name}/S", "-C", directory, "tree")
    return target


def build_deb(directory: Path) -> Path:
    root = _stage_tree(directory, "deb")
    architecture = subprocess.check_output(["dpkg", "--print-architecture"], text=True).strip()
    regular = (path for path in root.rglob("*") if path.is_file(follow_symlinks=False))
    files = sorted(path.relative_to(root) for path in regular)
    size = sum((root / name).lstat().st_size // 1024 + 1 for name in files)
    (root / "DEBIAN").mkdir()
    control = _render_template("deb/control", architecture=architecture, size=size)
    (root / "DEBIAN/control").write_text(control)
    (root / "DEBIAN/md5sums").write_bytes(subprocess.check_output(["md5sum", *files], cwd=root))
    for name in ("preinst", "postinst", "prerm", "postrm"):
        _write_script(root / "DEBIAN" / name, _render_template(f"deb/{name}"))
    target = DIST / f"bpfstat_{VERSION}_{architecture}.deb"
    # Debian 11's dpkg cannot read zstd.
    options = ("--root-owner-group", "-Zxz", "-z2")
    run("dpkg-deb", *options, "--build", root, target, env=_build_environment())
    return target


def build_rpm(directory: Path) -> Path:
    root = _stage_tree(directory, "rpm/root")
    system = {root / "usr" / name for name in SYSTEM_DIRECTORIES}
    owned = sorted({path for parent in system for path in parent.iterdir()} - system)
    files = "\n".join(f"/{path.relative_to(root)}" for path in owned)
    spec = directory / "rpm/bpfstat.spec"
    spec.write_text(_render_template("bpfstat.spec", files=files))
    macros = {"_topdir": directory / "rpm", "_rpmdir": DIST, "staged": root}
    options = [f"--define={name} {value}" for name, value in macros.items()]
    run("rpmbuild", "--quiet", "-bb", *options, spec, env=_build_environment())
    return DIST / f"bpfstat-{VERSION}-1.{platform.machine()}.rpm"


def _list_wheels(root: Path) -> set[str]:
    return {path.stem for path in root.glob("lib/bpfstat/lib/*/site-packages/*.dist-info")}


def _stage_tree(directory: Path, name: str) -> Path:
    layout = install.Layout({"DESTDIR": str(directory / name), "PREFIX": "/usr"})
    install.copy_tree(directory / "tree", layout)
    for listing in (install.FILE_LIST, install.DIRECTORY_LIST):
        layout.get_staged_path(listing).unlink()  # The package manager keeps its own.
    return directory / name


def _render_template(template: str, **values: object) -> str:
    project = tree.read_project_metadata()
    hooks = "".join((SCRIPT_DIR / name).read_text() for name in ("hooks.sh", "package-hooks.sh"))
    return Template((SCRIPT_DIR / template).read_text()).safe_substitute(
        values,
        version=VERSION,
        glibc=tree.GLIBC,
        summary=project["description"],
        author=project["authors"][0]["name"],
        hooks=hooks,
    )


def _write_script(path: Path, text: str) -> None:
    path.write_text(text)
    path.chmod(0o755)


def _get_time() -> str:
    """Return one mtime for all files, the last commit's if any, for reproducible builds."""
    script = "git log -1 --format=%ct 2>/dev/null || date +%s"
    commit = subprocess.check_output(script, shell=True, cwd=tree.CHECKOUT, text=True).strip()
    return os.environ.get("SOURCE_DATE_EPOCH") or commit


def _build_environment() -> dict[str, str]:
    return os.environ | {"SOURCE_DATE_EPOCH": _get_time()}


def main(directory: Path, formats: set[str]) -> None:
    builders = {"deb": build_deb, "rpm": build_rpm, "tar": build_tar}
    if unknown := formats - builders.keys():
        sys.exit(f"Unknown FORMATS {', '.join(unknown)}: choose from {', '.join(builders)}.")
    staging = (directory / "deb", directory / "rpm")
    run("rm", "-rf", directory / "tree", *staging)
    build_tree(directory)
    DIST.mkdir(exist_ok=True)
    with ThreadPoolExecutor() as pool:
        for path in pool.map(lambda name: builders[name](directory), sorted(formats)):
            print(f"Built {path.relative_to(tree.CHECKOUT)}")
    run("rm", "-rf", *staging)


if __name__ == "__main__":
    with install.exit_on_error("package"):
        main(Path(sys.argv[1]).resolve(), set(sys.argv[2:]))
