"""`top` and `doctor` where probes work. They run in the test's process, which starts sooner."""

import json
from pathlib import Path

import pytest

from bpfstat.cli.main import main
from bpfstat.collectors.probes import lifecycle as prober
from tests.support.targets import pin_to_cpus
from tests.support.traffic import Traffic

GUARDS = {
    "5.10": {"struct_ops", "sleepable", "programs", "tracing"},
    "6.12": {"sleepable"},
    "arm64": {"sleepable", "programs", "tracing"},
}


def run_doctor(capsys):
    assert main(["doctor", "--json"]) == 0
    return json.loads(capsys.readouterr().out)["checks"]


def get_section(checks, section):
    return {check["name"]: check for check in checks if check["section"] == section}


@pytest.mark.guests(*GUARDS)
def test_doctor_finds_every_method_and_this_kernels_guards(guest, capsys):
    checks = run_doctor(capsys)
    methods = get_section(checks, "methods")
    assert [check["verdict"] for check in methods.values()] == ["ok"] * 3, methods
    assert (get_section(checks, "events")["cycles"]["verdict"] == "ok") == (guest == "arm64")
    guards = get_section(checks, "crash guards")
    assert {name.split()[0] for name in guards if guards[name]["remedy"]} == GUARDS[guest]


def test_doctor_names_the_setting_that_hides_addresses(capsys):
    setting = Path("/proc/sys/kernel/kptr_restrict")
    before = setting.read_text()
    setting.write_text("2")
    try:
        methods = get_section(run_doctor(capsys), "methods")
    finally:
        setting.write_text(before)
    assert [check["verdict"] for check in methods.values()] == ["ok", "no", "ok"]
    assert "kptr_restrict below 2 (it is 2)" in methods["sample"]["remedy"]


@pytest.mark.guests("arm64")
def test_top_shows_a_probes_instructions_and_ipc(load, keep, capsys, monkeypatch):
    monkeypatch.setattr(prober, "SETTLING_SECONDS", 0)
    target = load("work_1000")
    keep(pin_to_cpus(0))  # Otherwise a run could include another vCPU's time slice.
    keep(Traffic(target, batch=1000, pause=0.05))
    flags = f"top --json -n 3 -I 300 -b {target.id} --search work_1000"
    assert main(flags.split()) == 0
    (program,) = json.loads(capsys.readouterr().out.splitlines()[-1])["programs"]
    assert program["method"] == "probe"
    assert program["events_per_run"]["instructions"] == pytest.approx(1000, rel=0.1)
    # The emulated PMU counts one cycle for each instruction.
    assert program["ipc"] == pytest.approx(1, rel=0.1)
