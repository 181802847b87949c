"""Runs `bpfstat stat` in the test's process to avoid start-up time, and parses its output."""

import json
import shlex
from typing import NamedTuple

from bpfstat.cli import main as cli


class CommandResult(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def objects(self):
        return [json.loads(line) for line in self.err.splitlines() if line.startswith("{")]

    @property
    def notes(self):
        return [line for line in self.err.splitlines() if line.startswith("bpfstat: ")]

    def get_values(self, event):
        """Return the JSON counter values of `event`: floats, or markers such as `<not counted>`."""
        texts = [row["counter-value"] for row in self.objects if row.get("event") == event]
        return [text if text.startswith("<") else float(text) for text in texts]


def invoke_cli(capfd, line):
    capfd.readouterr()
    status = cli.main(shlex.split(line))
    return CommandResult(status, *capfd.readouterr())


def build_driver_command(directory, *targets, times):
    """Return a shell command that runs each of `targets` with a repeat count of `times`."""
    packet = directory / "packet"
    packet.write_bytes(bytes(64))
    runs = (f"bpftool prog run id {t.id} data_in {packet} repeat {times}" for t in targets)
    return f"({' && '.join(runs)}) >/dev/null"
