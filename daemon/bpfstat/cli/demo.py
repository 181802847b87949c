"""Load sample programs and keep them busy, touching no real traffic."""

import shlex
import signal
import sys
import threading
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

lazy from bpfskel.skeleton import Skeleton

from ..discover import access
from ..service.signals import Signals
from . import serve

EXAMPLES = """
  bpfstat demo              then, in another terminal: bpfstat top
  bpfstat demo --serve      then: curl -s localhost:10435/metrics | grep demo_
"""

_ENTRY_PROGRAMS = ("demo_checksum", "demo_connection_tracker", "demo_router")
_CALLEE = "demo_policy"
_RUNS_PER_BATCH, _PAUSE_SECONDS = 100, 0.01
_NEXT_STEPS = """\
To see which lines, helpers and maps take the time, run these in another terminal:
  sudo {bpfstat} profile -F 4999 --timeout 10000
  sudo {bpfstat} profile -F 4999 --timeout 10000 -o flame.html   # then open it in a browser"""


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--serve",
        action="store_true",
        help="also run the daemon, with these programs selected and with the flags below",
    )
    serve.add_arguments(parser)


def run(args: Namespace) -> int:
    access.require_access()
    access.raise_limits()
    with _run_demo_programs():
        print(_NEXT_STEPS.format(bpfstat=shlex.quote(_get_script_path())), file=sys.stderr)
        if args.serve:
            args.select = [*(args.select or ()), *_ENTRY_PROGRAMS, _CALLEE]
            return serve.run(args)
        with Signals(signal.SIGINT, signal.SIGTERM) as signals:
            print(
                f"Running {', '.join(_ENTRY_PROGRAMS)} and {_CALLEE}. Ctrl-C unloads them.",
                flush=True,
            )
            signals.wait()
        return 0


def _get_script_path() -> str:
    """Return the script's absolute path, since sudo does not search a virtual environment."""
    script = Path(sys.argv[0])
    return str(script.absolute()) if script.name == "bpfstat" else "bpfstat"


@contextmanager
def _run_demo_programs() -> Iterator[None]:
    with Skeleton("demo") as skeleton, ExitStack() as stack:
        skeleton.load()
        with skeleton.get_map("stages") as stages, skeleton.get_program(_CALLEE) as callee:
            stages.put(0, callee)
        programs = [stack.enter_context(skeleton.get_program(name)) for name in _ENTRY_PROGRAMS]
        stop_event = threading.Event()

        def run_programs() -> None:
            while not stop_event.wait(_PAUSE_SECONDS):
                for program in programs:
                    program.run(_RUNS_PER_BATCH)

        thread = threading.Thread(target=run_programs)
        thread.start()
        stack.callback(thread.join)
        stack.callback(stop_event.set)
        yield
