"""Parses the command line, runs one command, and turns failures into messages."""

import argparse
import gc
import importlib
import os
import signal
import sys
from collections.abc import Iterable
from types import ModuleType

from .. import __version__, logs
from ..errors import UserError
from ..text import escape_text
from .numpy_check import NumpyCheck

# Each module has the command's description as its docstring, `EXAMPLES`, `add_arguments(parser)`
# and `run(args)`. It imports NumPy only lazily, since --help and clients must work without it.
COMMANDS = {
    "serve": "serve", "stat": "stat.command", "list": "list", "maps": "maps", "top": "top.command",
    "latency": "latency.command", "profile": "profile.command", "compare": "compare.command",
    "doctor": "doctor.command", "demo": "demo",
}  # fmt: skip


def build_parser(names: Iterable[str] = COMMANDS) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="bpfstat",
        description="What each BPF program on this host costs.",
        epilog="`bpfstat COMMAND --help` has the flags of each command, and examples.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"bpfstat {__version__}")
    commands = parser.add_subparsers(dest="subcommand", metavar="COMMAND", required=True)
    for name in names:
        module = _import_command(name)
        summary = (module.__doc__ or "").strip()
        command = commands.add_parser(
            name,
            help=summary.partition("\n")[0].replace("%", "%%"),
            description=summary,
            epilog=f"examples:{module.EXAMPLES}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        module.add_arguments(command)
    return parser


def main(argv: list[str] | None = None) -> int:
    arguments = sys.argv[1:] if argv is None else argv
    # Status 1 of `compare` means a regression, so none of its errors may exit with it.
    error_status = 2 if arguments[:1] == ["compare"] else 1
    try:
        if arguments[:1] == ["serve"] and "--check-config" not in arguments:
            _handle_signals_during_startup()
        # Import only the named command, so that the daemon does not keep the others in memory.
        names = arguments[:1] if arguments and arguments[0] in COMMANDS else COMMANDS
        args, unknown = build_parser(names).parse_known_args(arguments)
        if unknown:
            remedy = f"`bpfstat {args.subcommand} --help` shows its flags"
            raise UserError(
                f"unrecognized arguments: {escape_text(' '.join(unknown))}; {remedy}", 2
            )
        # Imports, probes and scrapes make many objects, hardly any in a cycle. With the default,
        # the garbage collector would scan them repeatedly.
        gc.set_threshold(50_000)
        sys.meta_path.insert(0, NumpyCheck)
        # NumPy would start a thread for each CPU, for linear algebra that bpfstat never uses.
        os.environ["OPENBLAS_NUM_THREADS"] = "1"
        if args.subcommand not in ("serve", "compare"):  # `serve` reads its settings file first.
            logs.configure_logging(args.log_level)
        status: int = _import_command(args.subcommand).run(args)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # for the flush at exit
        return 141
    except (UserError, OSError) as error:
        print(f"bpfstat: {error}", file=sys.stderr)
        return error.status if isinstance(error, UserError) else error_status
    except MemoryError:
        print("bpfstat: out of memory; raise the process's memory limit", file=sys.stderr)
        return error_status
    except Exception:
        if error_status == 1:  # The interpreter prints the traceback and exits with 1.
            raise
        sys.excepthook(*sys.exc_info())
        return error_status
    except KeyboardInterrupt:
        return 130


def _handle_signals_during_startup() -> None:
    """Ignore SIGHUP and exit on the others, since there is nothing to reload or clean up yet."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: os._exit(0))


def _import_command(name: str) -> ModuleType:
    return importlib.import_module(f".{COMMANDS[name]}", __package__)
