"""Builds a guest's kernel tree, initramfs and root file system."""

import asyncio
import compileall
import hashlib
import lzma
import re
import shutil
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

from . import CHECKOUT, debian
from .cache import ensure_cached, run_command

SUITES = {"5.10": "bullseye", "6.1": "bookworm", "6.12": "trixie", "newest": "sid"}
MODULES = (
    "virtio_pci", "9pnet_virtio", "9p", "overlay", "veth", "sch_ingress", "cls_bpf", "tun", "dummy",
)  # fmt: skip
ARM64_PACKAGES = ("bpftool", "coreutils", "dash", "iproute2", "libbpf1", "libstdc++6")
PYTHON = "{}.{}".format(*sys.version_info)


def fetch_kernel_tree(guest):
    release = "" if guest.kernel in SUITES else f"{guest.kernel}-"
    package = f"linux-image-{release}{guest.arch}"
    suite = SUITES.get(guest.kernel, "bookworm")
    return ensure_cached(
        f"linux-{guest.kernel}-{guest.arch}",
        lambda work_directory: debian.unpack_packages(
            work_directory, suite, guest.arch, [package], "linux-"
        ),
    )


def find_kernel_image(guest):
    return next(path for path in fetch_kernel_tree(guest).rglob("vmlinuz*") if path.is_file())


def ensure_root(guest):
    if guest.arch == "amd64":
        return guest.root or Path("/")
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    names = [re.match(r"[\w-]+", requirement)[0] for requirement in project["dependencies"]]
    pins = [f"{name}=={version(name)}" for name in (*names, "pytest", "pytest-timeout")]
    digest = hashlib.sha256(repr((ARM64_PACKAGES, PYTHON, pins)).encode()).hexdigest()[:8]
    return ensure_cached(
        f"root-arm64-{digest}", lambda work_directory: _make_arm64_root(work_directory, pins)
    )


def fetch_busybox(arch):
    tree = ensure_cached(
        f"busybox-{arch}",
        lambda work_directory: debian.unpack_packages(
            work_directory, "bookworm", arch, ["busybox-static"]
        ),
    )
    return tree / "bin/busybox"


def write_initramfs(guest, staging_directory):
    """Build the initramfs in the new `staging_directory`, and return the archive."""
    for directory in ("bin", "modules"):
        (staging_directory / directory).mkdir(parents=True)
    shutil.copy(fetch_busybox(guest.arch), staging_directory / "bin")
    shutil.copy(Path(__file__).with_name("init.sh"), staging_directory / "init")
    names = (*MODULES, "virtio_net") if guest.tap else MODULES
    for index, (name, image) in enumerate(_read_modules(fetch_kernel_tree(guest), names).items()):
        (staging_directory / f"modules/{index:02}-{name}.ko").write_bytes(image)
    archive = staging_directory.with_suffix(".cpio")
    run_command(
        "sh",
        "-c",
        'find . | "$0" cpio -o -H newc >"$1"',
        fetch_busybox("amd64"),
        archive,
        cwd=staging_directory,
    )
    return archive


def precompile_sources():
    """Compiling is slow under emulation, and whatever a guest compiles is lost with it."""
    for directory in ("daemon", "skel", "tests"):
        compileall.compile_dir(CHECKOUT / directory, quiet=2)


def _read_modules(tree, names):
    """Return the modules' images, each after its dependencies. Built-in ones have no file."""
    files = {path.name.split(".")[0].replace("-", "_"): path for path in tree.rglob("*.ko*")}
    ordered = {}

    def add_module(name):
        if name in files and name not in ordered:
            image = files[name].read_bytes()
            if files[name].suffix == ".xz":
                image = lzma.decompress(image)
            for dependencies in re.findall(rb"\0depends=([^\0]+)", image):
                for dependency in dependencies.decode().replace("-", "_").split(","):
                    add_module(dependency)
            ordered[name] = image

    for name in names:
        add_module(name)
    return ordered


def _make_arm64_root(work_directory, pins):
    tree = debian.unpack_packages(work_directory, "bookworm", "arm64", ARM64_PACKAGES, ".")
    asyncio.run(_add_arm64_python(tree / "opt/python"))
    library = tree / f"opt/python/lib/python{PYTHON}"
    run_command(
        *(sys.executable, "-m", "pip", "install", "--only-binary=:all:"),
        *(f"--platform=manylinux{glibc}_aarch64" for glibc in ("2014", "_2_28", "_2_34")),
        *("--target", library / "site-packages", *pins),
    )
    compileall.compile_dir(library, quiet=2)
    (tree / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/:/bin/sh\n")
    (tree / "etc/hosts").write_text("127.0.0.1 localhost\n")
    for name in ("python", "python3"):
        (tree / "usr/bin" / name).symlink_to(f"/opt/python/bin/python{PYTHON}")
    (tree / "usr/bin/bpfstat").write_text('#!/bin/sh\nexec python3 -m bpfstat "$@"\n')
    (tree / "usr/bin/bpfstat").chmod(0o755)
    return tree


async def _add_arm64_python(directory):
    """Debian 12's own Python is too old, so this one is conda-forge's."""
    import rattler

    glibc = rattler.GenericVirtualPackage(
        rattler.PackageName("__glibc"), rattler.Version("2.36"), rattler.BuildString("0")
    )
    platform = rattler.Subdir("linux-aarch64")
    records = await rattler.solve(
        ["conda-forge"],
        [f"python={PYTHON}"],
        platforms=[platform, "noarch"],
        virtual_packages=[glibc],
    )
    # The packages for any architecture, such as pip, are not needed.
    native = [record for record in records if record.subdir != "noarch"]
    await rattler.install(
        native,
        directory,
        platform=platform,
        show_progress=False,
        alternative_target_prefix="/opt/python",
    )
