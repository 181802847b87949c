"""Programs with known profiles, load generators for them, and profile parsers."""

import json
import os
import platform
import re
import subprocess
import tempfile
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path

from bpfskel.skeleton import Skeleton

from . import targets
from .daemon import run_bpfstat

MOUNT_TRACEFS = "mount -t tracefs none /sys/kernel/tracing"
_TYPE_TRACEPOINT = 2
_TEST_RUN_SCRIPT = """
import ctypes, struct, sys
number = {"x86_64": 321, "aarch64": 280}[sys.argv[2]]
call, packet = ctypes.CDLL(None).syscall, ctypes.create_string_buffer(64)
request = struct.pack("IIIIQQI", int(sys.argv[1]), 0, 64, 0, ctypes.addressof(packet), 0, 10**6)
print()
while call(number, 10, ctypes.create_string_buffer(request, 80), 80) == 0: pass
"""
# The pauses vary, since a timer can stay in phase with work that is strictly periodic.
_GETPPID_SCRIPT = (
    "import os, random\nprint()\nwhile os.getppid(): sum(range(random.getrandbits(8)))"
)


@contextmanager
def run_continuously(program):
    """Keep a networking program busy with BPF_PROG_TEST_RUN, from another process."""
    with targets.spawn_python(
        _TEST_RUN_SCRIPT, program.fd, platform.machine(), pass_fds=[program.fd]
    ):
        yield program


@contextmanager
def run_busy_xdp(name, source="profiled", **options):
    with targets.load(name, source, **options) as program, run_continuously(program):
        yield program


@contextmanager
def load_behind_tail_call(name, busy=True):
    """Load `name` as the tail-call target of `traced_entry`, which runs at each getppid()."""
    with ExitStack() as stack:
        enter = stack.enter_context
        with Skeleton("profiled", targets.PROGRAMS) as skeleton:
            skeleton.keep_only("traced_entry", name)
            skeleton.load()
            entry, callee = (
                enter(targets.duplicate_program(skeleton, n)) for n in ("traced_entry", name)
            )
            enter(skeleton.get_map("stages")).put(0, callee)
        event = "/sys/kernel/tracing/events/syscalls/sys_enter_getppid/id"
        if Path(event).exists():
            event = Path(event).read_text()
        else:
            event = targets.run_shell(f"unshare -m sh -c '{MOUNT_TRACEFS}; cat {event}'")
        enter(targets.attach_to_event(entry, _TYPE_TRACEPOINT, int(event)))
        if busy:
            enter(targets.spawn_python(_GETPPID_SCRIPT))
        yield callee


def record_profile(program, samples, hertz=999):
    """Return the entry of `program` in a JSON profile with at least `samples` samples of it."""
    milliseconds = 1300 * samples / hertz
    while True:
        flags = "-b", program.id, "-F", hertz, "--timeout", round(milliseconds), "--format", "json"
        result = run_bpfstat("profile", *flags)
        assert (result.returncode, result.stderr) == (0, "")
        [profile] = json.loads(result.stdout)["programs"]
        if profile["samples"] >= samples:
            return profile
        milliseconds *= min(1.3 * samples / max(profile["samples"], 1), 4)


def get_line_share(profile, text):
    return sum(line["percent"] for line in profile["lines"] if text in line.get("text", ""))


def get_map_shares(profile):
    """Return each map's percentage of the time in maps."""
    total = sum(row["percent"] for row in profile["maps"])
    return {row["name"]: 100 * row["percent"] / total for row in profile["maps"]}


def run_go_pprof(encoded, *flags):
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "profile").write_bytes(encoded)
        command = ["go", "tool", "pprof", *flags, f"{directory}/profile"]
        environment = os.environ | {"PPROF_TMPDIR": directory}
        result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def compare_functions_with_perf(programs, samples, seconds, hertz):
    """Return bpfstat's and perf's percentages for each leaf function, over the same period.

    Both count only stacks that contain one of `programs`, which are names.
    """
    bpfstat_counts, perf_counts = Counter(), Counter()
    while min(bpfstat_counts.total(), perf_counts.total()) < samples:
        with tempfile.TemporaryDirectory() as directory:
            record = f"perf record -q -N -B -a -g -e cpu-clock -F {hertz} -o {directory}/data"
            flags = f"-b {','.join(programs)} -F {hertz} --format folded"
            result = run_bpfstat("profile", *f"{flags} -- {record} sleep {seconds}".split())
            assert result.returncode == 0, result.stderr
            script = targets.run_shell(f"perf script -i {directory}/data -F ip,sym")
        for stack, count in (line.rsplit(" ", 1) for line in result.stdout.splitlines()):
            bpfstat_counts[[frame for frame in stack.split(";") if ":" not in frame][-1]] += int(
                count
            )
        for sample in script.split("\n\n"):
            frames = [
                re.sub("^bpf_prog_[0-9a-f]{16}_", "", frame) for frame in sample.split()[1::2]
            ]
            if set(frames) & set(programs):
                perf_counts[frames[0]] += 1
        assert bpfstat_counts and perf_counts
    return [
        {name: 100 * n / counts.total() for name, n in counts.items()}
        for counts in (bpfstat_counts, perf_counts)
    ]


def get_largest_difference(actual, expected):
    return max(
        (abs(actual.get(name, 0) - expected.get(name, 0)), name) for name in actual | expected
    )
