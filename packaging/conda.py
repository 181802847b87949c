"""Installs conda-forge packages at the versions in pins.toml."""

import asyncio
import datetime
import json
import sys
from pathlib import Path

import rattler

from tree import GLIBC, PINS


class Conda:
    """A new conda environment. `runtime_prefix`, if given, is the prefix embedded in its files."""

    def __init__(self, prefix: Path, *packages: str, runtime_prefix: str | None = None) -> None:
        self.prefix = prefix
        try:
            asyncio.run(self._install_packages(packages, runtime_prefix))
        except Exception as error:  # rattler's exceptions have no common base.
            sys.exit(f"Cannot install Python from conda-forge: {error}")
        self._records = [json.loads(path.read_text()) for path in prefix.glob("conda-meta/*.json")]

    @property
    def sysroot(self) -> Path:
        """The directory with the oldest glibc that the packages support."""
        (sysroot,) = self.prefix.glob("*-conda-linux-gnu/sysroot")
        return sysroot

    def find_package(self, name: str) -> tuple[str, str, str, str, list[Path]]:
        """Return the name, version, licence, home page and licence texts of a file's package."""
        (record,) = (item for item in self._records if name in item["files"])
        package = Path(record["extracted_package_dir"])
        texts = [*package.glob("info/licenses/**/*"), *package.glob("share/licenses/**/*")]
        if "GPL-3" in record["license"]:
            # The LGPL and GCC's exception extend the GPL, whose text only the linker's package has.
            (linker,) = (item for item in self._records if item["name"].startswith("ld_impl"))
            texts.append(Path(linker["extracted_package_dir"], "info/licenses/COPYING3"))
        home = json.loads((package / "info/about.json").read_text())["home"]
        return record["name"], record["version"], record["license"], home, texts

    async def _install_packages(
        self, packages: tuple[str, ...], runtime_prefix: str | None
    ) -> None:
        glibc = rattler.GenericVirtualPackage(
            rattler.PackageName("__glibc"), rattler.Version(GLIBC), rattler.BuildString("0")
        )
        detected = (package.into_generic() for package in rattler.VirtualPackage.detect())
        records = await rattler.solve(
            ["conda-forge"],
            [*PINS["conda"]["packages"], *packages, f"sysroot_{rattler.Subdir.current()}={GLIBC}"],
            virtual_packages=[glibc, *(item for item in detected if item.name != glibc.name)],
            exclude_newer=datetime.datetime.combine(
                PINS["conda"]["until"], datetime.time(), datetime.UTC
            ),
        )
        await rattler.install(
            records, self.prefix, show_progress=False, alternative_target_prefix=runtime_prefix
        )
