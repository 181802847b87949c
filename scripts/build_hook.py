"""Compiles the BPF objects into the wheel."""

import subprocess
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CompileObjects(BuildHookInterface):
    def initialize(self, version, build_data):
        # A temporary directory keeps a checkout's stale objects out of the wheel.
        self.output_directory = tempfile.TemporaryDirectory()
        if version == "editable":
            self.run_make()
            return
        self.run_make(f"OBJECT_DIR={self.output_directory.name}")
        for path in Path(self.output_directory.name).iterdir():
            build_data["force_include"][str(path)] = f"bpfskel/objects/{path.name}"

    def finalize(self, version, build_data, artifact_path):
        self.output_directory.cleanup()

    def run_make(self, *variables):
        try:
            subprocess.run(["make", "-s", "objects", *variables], cwd=self.root, check=True)
        except FileNotFoundError:
            raise SystemExit("Building bpfstat needs make. Install it, or use a wheel.") from None
        except subprocess.CalledProcessError:
            raise SystemExit("Cannot compile bpfstat's BPF objects: see above.") from None
