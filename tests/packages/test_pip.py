"""On QEMU's default CPU, a pip install names a remedy that works."""

import sys

import pytest

from tests.harness import CHECKOUT, machine
from tests.harness.cache import run_command


@pytest.mark.timeout(1800)
def test_the_remedy_for_a_cpu_without_x86_64_v2(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    run_command(sys.executable, "-m", "venv", tmp_path)
    run_command(tmp_path / "bin/pip", "install", CHECKOUT)
    command = ["env", "-u", "PYTHONPATH", f"{tmp_path}/bin/bpfstat", "list"]

    status, output = machine.run_in_guest("6.12", command, cpu_model="qemu64")
    assert status == 1, output
    run_command("sh", "-c", output.splitlines()[-1])  # on the host, since guests have no network
    status, output = machine.run_in_guest("6.12", command, cpu_model="qemu64")
    assert status == 0, output
