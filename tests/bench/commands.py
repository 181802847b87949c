"""The wall time of commands on this host, standalone and through the daemon."""

import subprocess
import sys
import tempfile

from bpfstat.discover import access
from tests.support.daemon import Daemon

from .report import print_heading, print_result
from .scale import load_programs, measure_median_ms
from .startup import BPFSTAT

# Each command uses its minimum measurement duration.
TOP = "top -n 1 -I 200"
COMMAND_LINES = (
    "list",
    "maps",
    TOP,
    "stat -b all --timeout 10",
    "latency -b all --timeout 10",
    "profile --timeout 10",
)


def measure_command_ms(*command):
    return measure_median_ms(lambda: subprocess.run(command, capture_output=True, check=True), 7)


def measure_compare_ms(programs):
    """Time `compare` on the output of `stat --per-program`, recorded while `programs` run."""
    command = [BPFSTAT, "stat", "-b", "all", "--per-program", "-j", "--timeout", "500", "-o"]
    with tempfile.NamedTemporaryFile() as result_file:
        with subprocess.Popen([*command, result_file.name], stderr=subprocess.DEVNULL) as stat:
            while stat.poll() is None:
                for program in programs:
                    program.run(100)
        return measure_command_ms(BPFSTAT, "compare", result_file.name, result_file.name)


def print_python_ratio(name, command_ms):
    python_ms = measure_command_ms(sys.executable, "-c", "pass")
    note = f"{command_ms:.0f} vs. {python_ms:.0f} ms"
    print_result(f"{name} vs. python -c pass", command_ms / python_ms, "x", note=note)


if __name__ == "__main__":
    access.raise_limits()
    print_heading("Commands (this host)")
    print_python_ratio("--version", measure_command_ms(BPFSTAT, "--version"))
    for count in (50, 1000):
        with load_programs(count) as programs:
            print_heading(f"With {count:,} programs: through the daemon, and as root without one")
            standalone_ms = {
                line: measure_command_ms(BPFSTAT, *line.split()) for line in COMMAND_LINES
            }
            print_result("doctor, as root", measure_command_ms(BPFSTAT, "doctor"), "ms")
            print_result("compare", measure_compare_ms(programs), "ms")
            with Daemon() as daemon:
                daemon.scrape()
                for line in COMMAND_LINES:
                    client_ms = measure_command_ms(
                        BPFSTAT, *line.split(), "--socket", daemon.socket
                    )
                    print_result(
                        line, client_ms, "ms", note=f"standalone {standalone_ms[line]:.0f} ms"
                    )
                print_result(
                    "top --url",
                    measure_command_ms(BPFSTAT, *TOP.split(), "--url", daemon.url),
                    "ms",
                )
