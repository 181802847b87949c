"""What `bpfstat stat` counts, and when."""

import os
import resource
import signal
import subprocess
import threading
import time

import pytest

from bpfstat.cli.session import Session
from tests.support.daemon import BPFSTAT, wait_until
from tests.support.stat import CommandResult, build_driver_command, invoke_cli
from tests.support.targets import Chain, is_loaded, load_without_btf
from tests.support.traffic import Traffic

NOT_COUNTED = "<not counted>"


@pytest.fixture
def run_stat(capfd):
    return lambda flags: invoke_cli(capfd, f"stat {flags}")


@pytest.fixture
def run_controlled(run_stat, tmp_path):
    """Run stat, initially disabled, until `send_commands` returns in another thread."""

    def run_controlled(flags, send_commands):
        control, ack, done = (tmp_path / name for name in ("control", "ack", "done"))
        for path in (control, ack, done):
            os.mkfifo(path)

        def send_command(text):
            control.write_text(text)
            with ack.open("rb") as replies:
                assert replies.read(5) == b"ack\n\0"

        def run_script():
            with done.open("w"):
                send_commands(send_command)

        thread = threading.Thread(target=run_script, daemon=True)
        thread.start()
        result = run_stat(f"{flags} -j -D -1 --control fifo:{control},{ack} -- cat {done}")
        thread.join(10)
        assert result.status == 0, result.err
        return result

    return run_controlled


@pytest.fixture
def start_stat(keep):
    """Return a function that starts stat as a subprocess."""

    def start_stat(*arguments, **options):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [*BPFSTAT, "stat", *map(str, arguments)]
        return keep(subprocess.Popen(command, text=True, **pipes, **options))

    return start_stat


def test_the_delay_postpones_counting_but_not_the_command(load, start_stat):
    target = load("work_1000")
    process = start_stat(
        "-b", target.id, "-j", "-D", 1500, "--", "sh", "-c", "echo started; read line"
    )
    assert process.stdout.readline() == "started\n"
    target.run(100)
    assert [process.stderr.readline() for _ in "12"] == ["Events disabled\n", "Events enabled\n"]
    target.run(200)
    assert CommandResult(0, *process.communicate("\n")).get_values("runs") == [200]


@pytest.mark.guests("5.10", "6.12")
def test_control_starts_and_stops_probes_and_statistics_together(load, keep, run_controlled):
    targets = [load("work_1000"), load("work_0"), keep(load_without_btf("bare"))]

    def send_commands(send_command):
        for run_count, command in (
            (1, "enable\n"),
            (20, "disable"),
            (300, "enable"),
            (4000, "disable\n"),
        ):
            for target in targets:
                target.run(run_count)
            send_command(command)
        targets[0].run(50000)

    ids = ",".join(str(target.id) for target in targets)
    result = run_controlled(f"-b {ids} -e runs,faults --per-program", send_commands)
    assert result.get_values("runs") == [4020] * 3
    assert result.get_values("faults") == [0, 0, NOT_COUNTED]
    (note,) = result.notes
    assert "no probe on bare" in note and "runs and time, from kernel statistics" in note


def test_a_sum_is_absent_while_a_term_is_missing(load, keep, run_controlled):
    probed, without_btf = load("work_1000"), keep(load_without_btf())

    def send_commands(send_command):
        send_command("enable")
        probed.run(10)
        send_command("enable")
        probed.run(10), without_btf.run(5)

    result = run_controlled(
        f"-b {probed.id},{without_btf.id} -e runs,faults -I 600000 --summary", send_commands
    )
    assert result.get_values("runs") == [0, 10, 15, 25]
    assert result.get_values("faults") == [NOT_COUNTED, 0, NOT_COUNTED, NOT_COUNTED]


def test_a_callee_has_time_from_samples_and_is_in_no_sum_twice(keep, run_stat, tmp_path):
    chain = keep(Chain())
    driver = build_driver_command(tmp_path, chain.entry, times=40000)
    command = f"-j -e runs,task-clock -- sh -c '{driver}'"
    both = run_stat(f"-b {chain.entry.id},{chain.callee.id} {command}")
    assert both.get_values("runs") == [40000]
    alone = run_stat(f"-b {chain.callee.id} {command}")
    assert alone.get_values("runs") == [NOT_COUNTED]
    assert alone.get_values("task-clock")[0] > 0
    assert "CPU time, from samples" in alone.notes[0]


def test_cpus_can_be_selected_and_reported_separately(load, run_controlled):
    target = load("work_0")

    def send_commands(send_command):
        send_command("enable")
        for cpu in range(3):
            target.run_on(cpu, 10**cpu)

    result = run_controlled(f"-b {target.id} -e runs -A -C 0,2", send_commands)
    assert [row["cpu"] for row in result.objects] == ["0", "2"]
    assert result.get_values("runs") == [1, 100]


def test_counts_outlive_their_program_and_new_programs_are_counted(load, run_controlled):
    first = load("work_1600")

    def send_commands(send_command):
        send_command("enable")
        first.run(7)
        first.close()
        second = load("work_1600")
        wait_until(lambda: not is_loaded(first.id))
        time.sleep(3)  # A new program is not probed for 2 s.
        send_command("ping")
        second.run(100)

    result = run_controlled("-b work_1600 -e runs", send_commands)
    assert result.get_values("runs") == [107]


def test_repetitions_give_the_mean_and_its_deviation(load, run_stat, tmp_path):
    target, marker = load("work_0"), tmp_path / "mark"
    short_run, long_run = (
        build_driver_command(tmp_path, target, times=run_count) for run_count in (100, 300)
    )
    script = f"if [ -e {marker} ]; then {long_run}; else touch {marker}; {short_run}; fi"
    result = run_stat(f'-b {target.id} -e runs -x, -r 2 -- sh -c "{script}"')
    assert result.err.split(",")[:4] == ["200", "", "runs", "50.00%"]


def test_interval_deadlines_do_not_drift_and_counts_sum_to_the_total(
    load, keep, run_stat, monkeypatch
):
    def wait(session, until, wake_on):
        deadlines.append(until)
        return real_wait(session, until, wake_on)

    deadlines, real_wait = [], Session.wait
    monkeypatch.setattr(Session, "wait", wait)
    target = load("work_0")
    keep(Traffic(target, batch=10, pause=0.01))
    result = run_stat(f"-b {target.id} -e runs -j -I 50 --interval-count 10 --summary")
    *intervals, total = result.get_values("runs")
    assert len(intervals) == 10 and sum(intervals) == total > 0
    steps = [(deadline - deadlines[0]) / 0.05 for deadline in deadlines]
    assert steps == pytest.approx(sorted(set(map(round, steps))), abs=1e-6)


def test_sigint_prints_the_partial_interval_and_the_command_inherits_the_original_state(
    load, start_stat
):
    def set_limits_and_signals():
        resource.setrlimit(resource.RLIMIT_NOFILE, (1000, 4000))
        signal.signal(signal.SIGINT, signal.SIG_IGN)

    def read_report(process):
        return list(iter(process.stdout.readline, "end\n"))

    target = load("work_0")
    script = "ulimit -n; env; grep -E 'Sig(Ign|Blk)' /proc/$$/status; ls /proc/$$/fd; echo end"
    options = {"preexec_fn": set_limits_and_signals, "env": {"PATH": os.environ["PATH"]}}
    expected = subprocess.check_output(["sh", "-c", script], text=True, **options)
    process = start_stat(
        *("-b", target.id, "-j", "-I", 600000, "--", "sh", "-c", f"{script}; exec sleep 600"),
        **options,
    )
    assert read_report(process) == expected.splitlines(keepends=True)[:-1]
    target.run(13)
    process.send_signal(signal.SIGINT)
    # The pipes close only when the command has ended too.
    assert CommandResult(0, *process.communicate(timeout=60)).get_values("runs") == [13]
    assert process.returncode == -signal.SIGINT


def test_a_killed_command_gives_a_failure_status(load, run_stat, tmp_path):
    script = tmp_path / "script"
    script.write_text("kill -KILL $$\n")
    script.chmod(0o755)
    result = run_stat(f"-b {load('work_0').id} -e runs -x, {script}")
    assert result.status == 128 + signal.SIGKILL
    assert result.err == f"{script}: Killed\n0,,runs,0,100.00,,\n"


def test_a_full_disk_is_an_error(load, run_stat):
    result = run_stat(f"-b {load('work_0').id} -e runs -o /dev/full true")
    assert result.status == 255 and "'/dev/full': No space left" in result.err


def test_a_selector_must_match(load, run_stat, tmp_path):
    target, existing = load("work_1000"), tmp_path / "earlier"
    existing.write_text("kept")
    assert "did you mean 'work_1000'" in run_stat(f"-b {target.id},wrok_1000 -o {existing}").err
    assert "removes every program" in run_stat(f"-b {target.id} --exclude 'work_*'").err
    assert existing.read_text() == "kept"


@pytest.mark.guests("arm64")
def test_instructions_per_run_reach_compare(load, run_stat, capfd, tmp_path):
    for name in "work_1000", "work_1600":
        target, result_path = load(name), tmp_path / name
        command = build_driver_command(
            tmp_path, target, times=10000
        )  # Enough runs to amortize an interrupt.
        flags = (
            f"-b {target.id} -e task-clock,cycles,instructions --per-program -j -o {result_path}"
        )
        assert run_stat(f"{flags} -- sh -c '{command}'").status == 0
        units = [
            row["metric-unit"] for row in CommandResult(0, "", result_path.read_text()).objects
        ]
        assert units == ["CPUs utilized", "GHz", "insn per cycle"]
        result_path.write_text(result_path.read_text().replace(name, "work"))

    files = f"{tmp_path}/work_1000 {tmp_path}/work_1600"
    result = invoke_cli(capfd, f"compare {files} -e instructions --fail-above 50%")
    old, new = map(float, result.out.splitlines()[1].split()[2:4])
    assert (result.status, old, new) == (1, pytest.approx(1000, 0.03), pytest.approx(1600, 0.03))
