"""Run a command as root in a guest, and exit with its status."""

import argparse
import sys

from . import HarnessError, machine
from .guests import GUESTS


def main():
    parser = argparse.ArgumentParser(
        prog="python -m tests.harness", description=__doc__, argument_default=argparse.SUPPRESS
    )
    parser.add_argument("name", metavar="GUEST", choices=GUESTS, help=", ".join(GUESTS))
    parser.add_argument("--cpus", type=int, help="possible CPUs")
    parser.add_argument("--offline", type=int, help="number of CPUs that start offline")
    parser.add_argument("--isolcpus", help="a CPU list, or '' for none")
    parser.add_argument("--icount", action=argparse.BooleanOptionalAction)
    parser.add_argument("--systemd", action=argparse.BooleanOptionalAction)
    parser.add_argument("--timeout", type=int, help="real seconds (default 600)")
    parser.add_argument("command", metavar="COMMAND", nargs="+", help="after --")
    try:
        return machine.run_in_guest(echo=True, **vars(parser.parse_args())).status
    except HarnessError as error:
        print(error, file=sys.stderr)
        return 125
    except KeyboardInterrupt:
        return 130


sys.exit(main())
