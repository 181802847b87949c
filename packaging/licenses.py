"""Collects the licences of everything that the packages bundle."""

import os
import shutil
import sys
from pathlib import Path

INTRODUCTION = """\
bpfstat's packages bundle the software below, with each one's licence in the directory of its name.
The libraries are linked dynamically and may be replaced. Python and the libraries that it and
libbpf need are conda-forge's builds, whose recipes are at https://github.com/conda-forge.

"""


class Licenses:
    def __init__(self, tree: Path) -> None:
        self._directory = tree / "share/doc/bpfstat/bundled"
        self._lines: set[str] = set()

    def add(self, name: str, version: str, license: str, source: str, texts: list[Path]) -> None:
        files = [path for path in texts if path.is_file()]
        if not files:
            sys.exit(f"{name} cannot be bundled, because it comes without its licence.")
        (self._directory / name).mkdir(parents=True, exist_ok=True)
        # NumPy has many licence files of the same name, for its vendored code.
        parent = Path(os.path.commonpath(path.parent for path in files))
        has_duplicates = len({path.name for path in files}) < len(files)
        for path in files:
            target_name = "-".join(path.relative_to(parent).parts) if has_duplicates else path.name
            shutil.copyfile(path, self._directory / name / target_name)
        self._lines.add(f"{name} {version}\n    Licence: {license}\n    Source: {source}\n")

    def write_list(self) -> None:
        lines = sorted(self._lines, key=str.lower)
        (self._directory / "README").write_text(INTRODUCTION + "".join(lines))
