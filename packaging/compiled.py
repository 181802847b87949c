"""Compiles the dependencies that have no binary distribution that runs on every target."""

import hashlib
import os
import platform
import shutil
import sys
import tempfile
import urllib.request
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from conda import Conda
from install import run
from tree import GLIBC, PINS

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "bpfstat-packages"
MIRROR = (os.environ.get("DEBIAN_MIRROR") or "http://deb.debian.org/debian").rstrip("/")

type Pin = dict[str, Any]


class Compiler:
    """conda-forge's GCC, which links against the oldest supported glibc. Results are cached."""

    def __init__(self, prefix: Path) -> None:
        self._prefix = prefix

    def build_wheel(self, pin: Pin) -> Path:
        (wheel,) = _build_cached(pin, self._make_wheel).iterdir()
        return wheel

    def build_library(self, pin: Pin) -> Path:
        """Return a directory with the library and its licence."""
        return _build_cached(pin, self._make_library)

    @cached_property
    def _environment(self) -> dict[str, str]:
        Conda(self._prefix, *PINS["conda"]["compilers"])
        flags = f"{PINS['conda']['compiler_flags']} -ffile-prefix-map={self._prefix}=."
        return os.environ | {
            "PATH": f"{self._prefix}/bin:{os.environ['PATH']}",
            "CC": "gcc",
            "CXX": "g++",
            "CFLAGS": flags,
            "CXXFLAGS": flags,
            "LDFLAGS": PINS["conda"]["linker_flags"],
            "CPATH": f"{self._prefix}/include",
            "LIBRARY_PATH": f"{self._prefix}/lib",
            "PKG_CONFIG_LIBDIR": f"{self._prefix}/lib/pkgconfig",
            "MAKEFLAGS": f"-j{os.process_cpu_count()}",
        }

    def _make_wheel(self, pin: Pin, output: Path) -> None:
        options = [f"--config-settings=setup-args={option}" for option in pin["meson"]]
        options += ["--quiet", "--no-deps", "--no-cache-dir", f"--no-binary={pin['name']}"]
        spec = f"{pin['name']}=={pin['version']}"
        run("python", "-Im", "pip", "wheel", *options, "-w", output, spec, env=self._environment)

    def _make_library(self, pin: Pin, output: Path) -> None:
        with tempfile.TemporaryDirectory() as name:
            source = Path(name)
            (source / "archive").write_bytes(_download_archive(pin))
            run("tar", "-xf", "archive", "--strip-components=1", "--no-same-owner", cwd=source)
            run("make", "-C", pin["directory"], *pin["make"], cwd=source, env=self._environment)
            shutil.copy(source / pin["directory"] / pin["soname"], output)
            shutil.copy(source / pin["license_file"], output)


def _build_cached(pin: Pin, build: Callable[[Pin, Path], None]) -> Path:
    inputs = (pin, PINS["conda"], GLIBC, platform.machine())
    entry = CACHE / f"{pin['name']}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:12]}"
    if not entry.exists():
        print(f"Compiling {pin['name']} {pin['version']} into {entry}", flush=True)
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as temporary:
            output = Path(temporary, "result")
            output.mkdir()
            build(pin, output)
            if not entry.exists():  # Another build may have finished first.
                output.rename(entry)
    return entry


def _download_archive(pin: Pin) -> bytes:
    failures = []
    for url in (template.format(debian=MIRROR) for template in pin["urls"]):
        try:
            with urllib.request.urlopen(url, timeout=60) as response:
                archive: bytes = response.read()
        except OSError as error:
            failures.append(f"{url} ({error})")
            continue
        if hashlib.sha256(archive).hexdigest() != pin["sha256"]:
            sys.exit(f"{url} does not match its sha256 in pins.toml.")
        return archive
    sys.exit(f"Cannot fetch {' or '.join(failures)}; DEBIAN_MIRROR can name another mirror.")
