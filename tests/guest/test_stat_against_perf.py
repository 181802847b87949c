"""The same command lines through perf and bpfstat."""

import os
import re
import shlex
import subprocess

import pytest

from tests.harness import perf
from tests.support.stat import CommandResult, build_driver_command, invoke_cli
from tests.support.targets import pin_to_cpus
from tests.support.traffic import Traffic

EVENTS = "-e cpu-clock,cycles"
COMMAND_LINES = [
    "-b {busy} {events} --timeout 300",
    "-b {busy},{idle} -e task-clock,cycles --no-big-num --no-scale -a -- sleep 0.3",
    r"-b {busy} {events} -x '\t' --summary --timeout 300",
    "-b {busy} {events} -I 300 --interval-count 2 --summary",
    "-b {busy} {events} -x ';' -I 300 --interval-count 2 --summary",
    "-b {busy} {events} -x, -I 300 --interval-count 1 --summary --no-csv-summary",
    "-b {busy} {events} -j -I 300 --interval-count 1 -D 100",
    "-b {busy} {events} -x, -I 60000 -a -- sleep 0.3",
    "-b {busy} {events} -A -a -x, -I 300 --interval-count 1",
    "-b {busy} {events} -A -a -I 300 --interval-count 1 --summary",
    "-b {busy} {events} -A -a -j --timeout 300",
    "-b {busy} {events} -a --timeout 300 -- sleep 60",
    "-b {busy} {events} -x, --timeout 300 -o {file}",
    "-b {busy} {events} -j --timeout 300 -o {file} --append",
    "-b {busy} {events} -x, --timeout 300 --log-fd 1",
    "-b {idle} -a -x, -o - -- sh -c 'echo out; echo err >&2; exit 7'",
    "-b {idle} -x, true",
    "-b {idle} {events} -- true",
    "-b {idle} -e cpu-clock -ddd -x, --timeout 100",
]
FAILING_COMMAND_LINES = [
    "-b {idle} -e cylces --timeout 100",
    "-b {idle} -e cpu-clock -a -- /no/such/command",
    "-b 2000000000 -e cpu-clock --timeout 100",
    "-b {idle} --timeout 5",
    "-b {idle} --timeout 100 -I 100",
    "-b {idle} --interval-count 1",
    "-b {idle} -x, -B",
    "-b {idle} -o {file} --log-fd 1",
    "-b {idle} -o /no/such/directory/file",
]


def run_perf(line):
    command = [perf.ensure_binary(), "stat", *shlex.split(line)]
    process = subprocess.run(command, capture_output=True, text=True, close_fds=False)
    return CommandResult(process.returncode, process.stdout, process.stderr)


def normalize_output(text):
    """Mask the values, and remove the differences that docs/stat.md lists."""
    text = re.sub(r"(?m)^.*,runs,.*\n", "", text)
    text = re.sub(r"(\S+) \[(software|hardware)\]( *)", _strip_pmu, text)
    text = re.sub(r"(?m)^# started on \w{3} \w{3} [ \d]\d [\d:]{8} \d{4}$", "# started on", text)
    # Emulation preempts some runs, which bpfstat does not measure.
    text = re.sub(r"(?m)  \(\d+\.\d\d%\)$", "", text)
    return re.sub(r"(?<![\w.])( {2,})?(\d+)(\.\d+)?", _mask_number, text)


def _mask_number(match):
    """A padded number keeps its width, every number its decimals, and 0 stays 0."""
    padding, integer, decimals = match.groups("")
    digit = "0" if integer + decimals == "0" else "9"
    return digit.rjust(len(padding + integer) if padding else 1) + re.sub(r"\d", "9", decimals)


def _strip_pmu(match):
    return match[1].ljust(len(match[0])) if match[3] else match[1]


@pytest.fixture
def placeholders(load, keep, tmp_path):
    busy, idle = load("work_20000"), load("work_0")
    keep(Traffic(busy, batch=20, pause=0.01, cpu=1))
    return {"busy": busy.id, "idle": idle.id, "events": EVENTS, "file": tmp_path / "result"}


@pytest.mark.parametrize("line", COMMAND_LINES)
def test_output_and_status_match_perf(line, placeholders, capfd):
    def capture_output(run):
        placeholders["file"].write_text("earlier\n")
        status, out, err = run(line.format(**placeholders))
        return (
            status,
            normalize_output(out),
            normalize_output(err),
            normalize_output(placeholders["file"].read_text()),
        )

    assert capture_output(lambda flags: invoke_cli(capfd, f"stat {flags}")) == capture_output(
        run_perf
    )


@pytest.mark.parametrize("line", FAILING_COMMAND_LINES)
def test_failures_have_perfs_status(line, load, tmp_path, capfd):
    flags = line.format(idle=load("work_0").id, file=tmp_path / "result")
    actual, reference = invoke_cli(capfd, f"stat {flags}"), run_perf(flags)
    assert actual.status == reference.status != 0
    assert (actual.out, actual.err) == ("", actual.notes[0] + "\n")
    assert not (tmp_path / "result").exists()


def test_control_acknowledgements_match_perf(load, capfd):
    def exchange_commands(run):
        (control_reader, control_writer), (ack_reader, ack_writer) = os.pipe(), os.pipe()
        for fd in (control_reader, ack_writer):
            os.set_inheritable(fd, True)
        os.write(control_writer, b"enable\nping\ndisable\n")
        result = run(
            f"-b {target.id} {EVENTS} -x, --control fd:{control_reader},{ack_writer} --timeout 500"
        )
        for fd in (control_reader, control_writer, ack_writer):
            os.close(fd)
        with open(ack_reader, "rb") as replies:
            return result, replies.read()

    target = load("work_0")
    assert exchange_commands(lambda flags: invoke_cli(capfd, f"stat {flags}")) == exchange_commands(
        run_perf
    )


@pytest.mark.guests("icount")
def test_raw_counts_differ_from_perfs_by_a_fixed_overhead(load, tmp_path, capfd):
    def measure_ns_per_run(run, target):
        command = build_driver_command(tmp_path, target, times=2000)
        result = run(f"-b {target.id} -e cpu-clock -j -a -- sh -c '{command}'")
        return result.get_values("cpu-clock")[0] * 1e6 / 2000

    targets = load("work_1000"), load("work_20000")
    with pin_to_cpus(0):
        actual = [
            measure_ns_per_run(lambda flags: invoke_cli(capfd, f"stat --raw {flags}"), target)
            for target in targets
        ]
        reference = [measure_ns_per_run(run_perf, target) for target in targets]
    print("ns per run:", actual, reference)
    assert actual[1] - actual[0] == pytest.approx(reference[1] - reference[0], rel=0.02)
    assert 1000 < actual[0] < reference[0]
