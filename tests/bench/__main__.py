"""Runs the named benchmarks, or all. Requires root and an otherwise idle machine."""

import argparse
import subprocess
import sys

from tests.harness import machine

HOST = "host"
ONE_CPU = {"cpus": 1, "isolcpus": None, "offline": 0}
# The environments of each benchmark: guest names, or HOST.
BENCHMARKS = {
    "probe": ["icount"],
    "accuracy": ["icount"],
    "agents": ["icount"],
    "hardware": ["arm64"],
    "function": ["icount", "newest"],
    "startup": ["icount"],
    "many_probes": ["icount"],
    "high_rate": [HOST],
    "commands": [HOST],
    "profile": [HOST],
    "scale": [HOST],
    "maps": [HOST],
    "map_fill": ["icount"],
    "accumulators": [HOST],
    "rings": [HOST],
}


def run_benchmark(name, environment):
    module = ["-m", f"tests.bench.{name}"]
    if environment == HOST:
        return subprocess.call([sys.executable, *module])
    overrides = {"icount": True} if environment == "newest" else {}
    return machine.run_in_guest(
        environment, ["python3", *module], echo=True, timeout=3000, **ONE_CPU, **overrides
    ).status


def main():
    parser = argparse.ArgumentParser(prog="make bench ARGS=", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(BENCHMARKS))
    for name in parser.parse_args().names or BENCHMARKS:
        if name not in BENCHMARKS:
            parser.error(f"no benchmark {name!r}; choose from {', '.join(BENCHMARKS)}")
        for environment in BENCHMARKS[name]:
            print(f"\n[{name} on {environment}]", end="", flush=True)
            if status := run_benchmark(name, environment):
                return status
    return 0


sys.exit(main())
