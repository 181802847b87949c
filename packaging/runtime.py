"""Usage: runtime.py DIRECTORY. Build DIRECTORY/runtime, with all dependencies except glibc.

It has Python and its libraries from conda-forge, wheels from PyPI, and NumPy, libbpf and libpfm
from source. Each binary finds the others by a relative RPATH, so the tree is relocatable.
"""

import platform
import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from compiled import Compiler
from conda import Conda
from install import ENVIRONMENT, exit_on_error, run
from licenses import Licenses
from tree import GLIBC, PINS, pip_install

# These parts of Python are large, or would require further libraries.
EXCLUDE = shutil.ignore_patterns(
    *"""__pycache__ *.orig config-3* ensurepip idlelib pydoc_data site-packages sqlite3 test
    tkinter turtle* venv _ctypes_test.* _curses_panel.* _dbm.* _gdbm.* _sqlite3.* _test*
    _tkinter.* _uuid.* _xx* readline.* xx*""".split()  # noqa: SIM905
)
UNUSED_IN_NUMPY = (
    "tests",
    "f2py",
    "_pyinstaller",
    "include",
    "*.a",
    "*.pyi",
    "*_tests.*.so",
    "_simd.*",
)

# The libraries look for their data under this prefix, where only root can write.
PREFIX = f"/usr/{ENVIRONMENT}"
# Terminal descriptions and certificate authorities should be the host's, on Debian and on RHEL.
HOST_DATA = {
    f"{PREFIX}/share/terminfo": "/etc/terminfo:/lib/terminfo:/usr/share/terminfo",
    # Hosts keep xterm's description in x/xterm, and conda's ncurses would look in 78/xterm.
    "%s/./%02x/%s": "%s/./%c/%s",
    f"{PREFIX}/ssl/certs": "/etc/ssl/certs",
    f"{PREFIX}/ssl/cert.pem": "/etc/pki/tls/cert.pem",
}


def add_python(conda: Conda, environment: Path, licenses: Licenses) -> None:
    name = (conda.prefix / "bin/python").resolve().name
    _copy_from_conda(conda, f"bin/{name}", environment, licenses)
    (environment / "bin/python").symlink_to(name)
    library = environment / "lib" / name
    shutil.copytree(conda.prefix / "lib" / name, library, ignore=EXCLUDE, copy_function=shutil.copy)
    run("strip", "--strip-unneeded", *library.glob("lib-dynload/*.so"))


def add_compiled(compiler: Compiler, environment: Path, licenses: Licenses) -> None:
    for pin in PINS["libraries"]:
        directory = compiler.build_library(pin)
        shutil.copy(directory / pin["soname"], environment / "lib")
        texts = [directory / pin["license_file"]]
        licenses.add(pin["name"], pin["version"], pin["license"], pin["home"], texts)


def add_wheels(python: Path, numpy: Path, environment: Path, licenses: Licenses) -> None:
    (site,) = (path / "site-packages" for path in environment.glob("lib/python3*"))
    minors = range(int(GLIBC.split(".")[1]), 16, -1)
    systems = ("linux", *(f"manylinux_2_{minor}" for minor in minors))
    platforms = [f"--platform={system}_{platform.machine()}" for system in systems]
    options = ("--only-binary=:all:", "--no-deps", "--target", site)
    pip_install(sys.executable, python, *options, *platforms, numpy, *PINS["pypi"]["packages"])
    for wheel in metadata.distributions(path=[str(site)]):
        in_metadata = (file for file in wheel.files or () if file.parts[0].endswith(".dist-info"))
        texts = [site / file for file in in_metadata if "licen" in str(file).lower()]
        license_name = wheel.metadata.get("License-Expression", "see its directory")
        source = f"https://pypi.org/project/{wheel.name}/{wheel.version}/"
        licenses.add(wheel.name, wheel.version, license_name, source, texts)
    unused = [path for pattern in UNUSED_IN_NUMPY for path in site.glob(f"numpy/**/{pattern}")]
    run("rm", "-rf", site / "bin", site / "tornado/test", *unused)


def strip_compiled(conda: Conda, environment: Path) -> None:
    """conda's GCC adds its own directory to RPATH. A library without an RPATH uses Python's."""
    libraries = (environment / "lib" / pin["soname"] for pin in PINS["libraries"])
    binaries = [*libraries, *environment.glob("lib/*/site-packages/numpy/**/*.so")]
    run("strip", "--strip-unneeded", *binaries)
    run(conda.prefix / "bin/patchelf", "--remove-rpath", *binaries)


def add_needed_libraries(conda: Conda, environment: Path, licenses: Licenses) -> None:
    """Copy each library that a binary needs and glibc lacks, and reject a newer glibc."""
    pending = [path for path in environment.rglob("*") if ".so" in path.suffixes]
    known = {path.name for path in (*pending, *(conda.sysroot / "lib64").iterdir())}
    pending.append(environment / "bin/python")
    while pending:
        path = pending.pop()
        libraries, versions = _read_dependencies(path)
        for version in versions:
            if _parse_version(version) > _parse_version(GLIBC):
                sys.exit(f"{path} needs glibc {version}, but the packages support {GLIBC}.")
        for name in libraries - known:
            known.add(name)
            _copy_from_conda(conda, f"lib/{name}", environment, licenses)
            pending.append(environment / "lib" / name)


def use_host_data(environment: Path) -> None:
    """Rewrite paths in the libraries. Setting variables instead would affect a measured command."""
    for old, new in HOST_DATA.items():
        # conda adds NUL padding after each path that has its prefix.
        size = max(len(old), len(new)) + 1
        before, after = (text.encode().ljust(size, b"\0") for text in (old, new))
        libraries = [path for path in environment.glob("lib/*.so*") if before in path.read_bytes()]
        if not libraries:
            sys.exit(f"No bundled library contains {old}: revise HOST_DATA.")
        for path in libraries:
            path.write_bytes(path.read_bytes().replace(before, after))


def _copy_from_conda(conda: Conda, name: str, environment: Path, licenses: Licenses) -> None:
    if not (conda.prefix / name).exists():
        sys.exit(f"A bundled binary needs {name}: add its package to pins.toml.")
    (environment / name).parent.mkdir(parents=True, exist_ok=True)
    run("strip", "--strip-unneeded", "-o", environment / name, conda.prefix / name)
    licenses.add(*conda.find_package(name))


def _read_dependencies(path: Path) -> tuple[set[str], set[str]]:
    """Return the libraries and the versions of glibc that a binary needs."""
    text = subprocess.check_output(["objdump", "--private-headers", path], text=True)
    if re.search(r"(?m)^ +R(UN)?PATH +(.*:)?[^$ ]", text):
        sys.exit(f"{path} would look for libraries outside the package.")
    return set(re.findall(r"(?m)^ +NEEDED +(\S+)", text)), set(re.findall(r"GLIBC_([\d.]+)", text))


def _parse_version(version: str) -> list[int]:
    return [int(part) for part in version.split(".")]


def main(directory: Path) -> None:
    # Only a complete tree gets the name of the make target.
    staging, target = directory / "runtime.new", directory / "runtime"
    run("rm", "-rf", staging, target, directory / "conda", directory / "compiler")
    print("Building the bundled Python and libraries", flush=True)
    conda = Conda(directory / "conda", "patchelf", runtime_prefix=PREFIX)
    compiler = Compiler(directory / "compiler")
    environment, licenses = staging / ENVIRONMENT, Licenses(staging)
    add_python(conda, environment, licenses)
    add_compiled(compiler, environment, licenses)
    add_wheels(
        conda.prefix / "bin/python", compiler.build_wheel(PINS["numpy"]), environment, licenses
    )
    run("rm", "-rf", directory / "compiler")
    strip_compiled(conda, environment)
    add_needed_libraries(conda, environment, licenses)
    use_host_data(environment)
    licenses.write_list()
    staging.rename(target)


if __name__ == "__main__":
    with exit_on_error("package"):
        main(Path(sys.argv[1]).resolve())
