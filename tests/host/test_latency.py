"""`bpfstat latency` on user functions, whose calls are of known number and length."""

import json
import shutil
import subprocess

import pytest

from tests.support.daemon import BPFSTAT, run_bpfstat
from tests.support.targets import PROGRAMS, load_without_btf

pytestmark = pytest.mark.exclusive

CALLS = PROGRAMS / "calls"


def record_histograms(*arguments):
    result = run_bpfstat("latency", "-j", "--hide-empty", *arguments)
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_the_table_has_perfs_layout_with_statistics_below():
    result = run_bpfstat("latency", "-b", "-T", f"{CALLS}:spin", "--", CALLS, "spin", 200)
    lines = result.stdout.splitlines()
    assert lines[1] == f"#   DURATION     |      COUNT | {'GRAPH':46} |"
    rows = {row[:16].strip(): int(row.split("|")[1]) for row in lines[2:24]}
    assert [*rows][:2] + [*rows][-2:] == [
        "0 - 1    us",
        "1 - 2    us",
        "512 - 1024 ms",
        "1 - ...   s",
    ]
    assert sum(rows.values()) == 200
    assert max(rows, key=rows.get) == "256 - 512  us"
    assert "      count: 200" in lines


def test_linear_buckets():
    flags = "--bucket-range", 100, "--min-latency", 200, "--max-latency", 300
    [histogram] = record_histograms("-T", f"{CALLS}:spin", *flags, "--", CALLS, "spin", 10)
    assert histogram["buckets"] == [{"le_ns": None, "count": 10}]
    assert histogram["mean_ns"] > 300_000
    assert "p50_ns" not in histogram


def test_recursion_and_a_shared_library_at_once():
    levels, sleeps = record_histograms(
        "-T", f"{CALLS}:recurse,libc:usleep", "--", CALLS, "recurse", 5
    )
    assert levels["count"] == sleeps["count"] == 20
    # The four levels contain one, two, three and four sleeps.
    assert levels["sum_ns"] == pytest.approx(2.5 * sleeps["sum_ns"], rel=0.3)


def test_indirect_and_versioned_symbols():
    functions = "libc:strlen,libc:pthread_create@@GLIBC_2.34"
    indirect, _ = record_histograms("-T", functions, "--", CALLS, "strlen", 1000)
    _, versioned = record_histograms("-T", functions, "--", CALLS, "die", 7)
    assert (indirect["count"], versioned["count"]) == (1000, 7)


def test_a_thread_that_dies_in_the_call_gives_no_duration():
    [histogram] = record_histograms("-T", f"{CALLS}:maybe_die", "--", CALLS, "die", 20)
    assert (histogram["runs"], histogram["count"]) == (40, 20)


def test_a_call_longer_than_32_bits_of_nanoseconds():
    [histogram] = record_histograms("-n", "-T", f"{CALLS}:spin", "--", CALLS, "long", 1)
    assert histogram["buckets"] == [{"le_ns": 2**33, "count": 1}]
    assert histogram["sum_ns"] > 4.4e9


def test_scope_and_filter(tmp_path, keep):
    """A private copy of the binary keeps the system-wide probe out of other processes."""
    copy = shutil.copy(CALLS, tmp_path / "worker")
    other = keep(subprocess.Popen([copy, "spin", "1000000"]))
    try:
        flags = "-T", f"{copy}:spin"
        [command_only] = record_histograms(
            *flags, "--filter", "comm == nobody", "--", copy, "spin", 50
        )
        [system_wide] = record_histograms(*flags, "-a", "--", copy, "spin", 500)
        [by_pid] = record_histograms(
            *flags, "-p", other.pid, "--filter", "comm == worker", "--timeout", 200
        )
    finally:
        other.kill()
    assert (command_only["count"], command_only["dropped"]) == (0, 50)
    assert system_wide["count"] > 500
    assert (by_pid["count"] > 0, by_pid["dropped"]) == (True, 0)


def test_the_exit_status_is_the_commands():
    assert run_bpfstat("latency", "-T", f"{CALLS}:spin", "--", "sh", "-c", "exit 7").returncode == 7


def test_a_program_without_a_probe_gets_its_count_and_mean(keep):
    target = keep(load_without_btf("bare"))
    result = run_bpfstat("latency", "-b", target.id, "-j", "--timeout", 50)
    assert "no histogram of bare (id " in result.stderr and "without BTF" in result.stderr
    assert json.loads(result.stdout).items() >= {"runs": 0, "buckets": None}.items()


def test_programs_without_a_probe_share_one_note(keep):
    for _ in range(5):
        keep(load_without_btf("bare"))
    result = run_bpfstat("latency", "-b", "bare", "-j", "--timeout", 50)
    assert (result.stdout.count("\n"), result.stderr.count("\n")) == (5, 1)
    assert "and 2 more: it was loaded without BTF" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-T", "promtool:main"], "has Go code"),
        (["-T", "libc:mallok"], "did you mean 'malloc'?"),
        (["-T", "libc:memcpy@NONE"], "memcpy@GLIBC_2.14 and memcpy@GLIBC_2.2.5"),
        (["-T", "libc:_setjmp"], "would crash"),
        (["-T", "/etc/passwd:main"], "not an ELF file"),
        (["-T", "/no/such:main"], "no such file"),
        (["-T", "a b"], "is not a function"),
        (["-T", f"{CALLS}:spin", "-p", "0"], "no such process"),
        (["-T", f"{CALLS}:spin", "--bucket-range", "1", "--max-latency", "99"], "64 buckets"),
        (["-T", f"{CALLS}:spin", "--filter", "pid = 1"], "write =="),
        ([], "either -b SEL"),
    ],
)
def test_bad_input(arguments, message):
    result = run_bpfstat("latency", *arguments, "--", "true")
    assert result.returncode == 1
    assert message in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize("command", ["stat", "latency"])
def test_task_terms_are_refused_for_packet_programs(command, load):
    result = run_bpfstat(
        command, "-b", load("xdp_guard").id, "--filter", "cpu < 9, pid == 1", "--", "true"
    )
    assert result.returncode
    assert "runs on behalf of no task, so pid" in result.stderr


def test_a_pid_namespace_is_refused_rather_than_miscounted():
    command = ["unshare", "-pf", "--mount-proc", *BPFSTAT, "latency", "-T", f"{CALLS}:spin", "true"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, "")
    assert "not the kernel's; use -a" in result.stderr


def test_a_percentile_needs_runs_above_it():
    [few], [more] = (
        record_histograms("-T", f"{CALLS}:spin", "--", CALLS, "spin", n) for n in (1, 20)
    )
    assert [[key for key in histogram if key[1].isdigit()] for histogram in (few, more)] == [
        [],
        ["p50_ns", "p90_ns"],
    ]


@pytest.mark.parametrize("command", ["stat", "latency"])
def test_a_filter_with_no_probe_to_apply_it_is_refused(command, keep):
    target = keep(load_without_btf("bare"))
    result = run_bpfstat(command, "-b", target.id, "--filter", "cpu == 0", "--timeout", 100000)
    assert result.returncode == 1
    assert "this needs a probe" in result.stderr


def test_a_mistyped_command_preserves_the_previous_result(load, tmp_path):
    (result := tmp_path / "old.json").write_text("kept")
    assert (
        run_bpfstat("stat", "-b", load("work_0").id, "-o", result, "--", "./nope").returncode == 255
    )
    assert result.read_text() == "kept"
