"""The CPU time of a ten-second profile, compared with perf."""

import resource
import sys
import tempfile

from tests.support import profiles, targets

from .report import print_heading, print_result


def measure_cpu_seconds(command):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    targets.run_shell(command)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


if __name__ == "__main__":
    print_heading("A profile at 999 Hz for 10 s, from start to report (this host)")
    with profiles.run_busy_xdp("xdp_maps"), tempfile.TemporaryDirectory() as directory:
        bpfstat_seconds = measure_cpu_seconds(
            f"{sys.executable} -m bpfstat profile -F 999 --timeout 10000"
        )
        perf = f"perf --buildid-dir {directory}/cache"
        perf_seconds = measure_cpu_seconds(
            f"{perf} record -a -g -F 999 -o {directory}/data sleep 10 && "
            f"{perf} report --stdio -i {directory}/data"
        )
    note = f"{bpfstat_seconds:.2f} vs. {perf_seconds:.2f} s"
    print_result(
        "CPU time vs. perf record -a -g and report",
        bpfstat_seconds / perf_seconds,
        "x",
        at_most=0.5,
        note=note,
    )
