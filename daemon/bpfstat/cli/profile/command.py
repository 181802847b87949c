"""Show which source lines, helpers and maps take the time of BPF programs.

It samples kernel stacks and attaches to no program. It ends with the command, with --timeout, or
on Ctrl-C.
"""

import math
import sys
from argparse import REMAINDER, ArgumentParser, Namespace
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

from ...config.ranges import make_number_parser
from ...config.settings import UNLIMITED, read_request
from ...errors import UserError
from ...model.counters import Method
from ...model.profile import Profile
from ...model.reasons import explain_reason
from ...render.flame_graph import format_folded, render_html
from ...render.pprof import encode_profile
from ...render.profile_notes import build_all_notes
from ..flags import add_client_flags, add_settings
from ..session import Session, check_command, get_command
from .document import encode_json
from .text import ROWS, format_text

EXAMPLES = """
  bpfstat profile --timeout 10000                 all programs, for ten seconds
  bpfstat profile -b xdp_lb -- ./load-test
  bpfstat profile --timeout 10000 -o flame.html   a flame graph
  bpfstat profile -b 'lb_*' -o old.json -- ./load-test     later: bpfstat compare old.json new.json
"""

_FORMATS = ("text", "json", "folded", "pprof", "html")
_MAX_STACKS = 200_000
_MAX_RATE_SYSCTL = Path("/proc/sys/kernel/perf_event_max_sample_rate")
_EXTENSIONS = {
    ".json": "json", ".folded": "folded", ".pprof": "pprof", ".pb.gz": "pprof", ".html": "html",
}  # fmt: skip


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    help_text = "only these programs and those that they call (default: all); as for `stat`"
    add_settings(parser, "select", help=help_text)
    add_settings(parser, "exclude", help="leave out these programs")
    add(
        "--timeout",
        type=make_number_parser(10, 10**12, int),
        metavar="MS",
        help="stop after this long",
    )
    add(
        "-F",
        "--freq",
        type=make_number_parser(10, 10_000, int),
        metavar="HZ",
        help="samples per second on each CPU (default: 1000, and less beyond 16 CPUs)",
    )
    add("--format", choices=_FORMATS, help="default: by the extension of -o, or else text")
    add("-o", "--output", metavar="FILE", help="write here instead of to standard output")
    add(
        "-n",
        "--rows",
        type=make_number_parser(1, 10**6, int),
        default=ROWS,
        metavar="N",
        help=f"the maximum number of programs in the text, and of rows per table (default: {ROWS})",
    )
    add_settings(parser, "isolated_cpus")
    add_client_flags(parser)
    add("command", nargs=REMAINDER, metavar="-- COMMAND", help="sample while this runs")


def run(args: Namespace) -> int:
    argv, path = get_command(args), None if args.output == "-" else args.output
    check_command(argv)
    implied = (name for suffix, name in _EXTENSIONS.items() if (path or "").endswith(suffix))
    format_name = args.format or next(implied, "text")
    if format_name == "pprof" and path is None and sys.stdout.isatty():
        raise UserError("pprof is a binary format; name a file with -o")
    _check_frequency(args.freq)
    request = read_request(
        args,
        events=(),
        budget=UNLIMITED,
        sample_rate=args.freq,
        profile_stacks=_MAX_STACKS,
        catch_new_programs=bool(argv),
        max_programs=sys.maxsize,
        retention=math.inf,
    )
    with Session(args, *request) as session, ExitStack() as stack:
        if reason := session.snapshot.unavailable.get(Method.SAMPLE):
            raise UserError(f"cannot sample stacks: {explain_reason(reason)}")
        # Open now to detect a bad path, but truncate only when there is a new result.
        output = sys.stdout.buffer if path is None else stack.enter_context(_open_output(path))
        if not (argv or args.timeout):
            print("bpfstat: sampling until Ctrl-C", file=sys.stderr)
        session.set_enabled(True)
        session.launch_command(argv)
        session.measure_until_timeout(args.timeout)
        session.require_matches()
        profile = session.snapshot.profile
        assert profile
        if path is not None and Path(path).is_file():
            output.truncate(0)
        output.write(_encode_profile(profile, format_name, args.rows))
        output.flush()
        if format_name in ("folded", "pprof"):
            for note in build_all_notes(profile)[: args.rows]:
                print(f"bpfstat: {note}", file=sys.stderr)
        session.finish_command(terminate=True)
    return session.get_exit_status()


def _check_frequency(hz: int | None) -> None:
    if hz and _MAX_RATE_SYSCTL.exists() and hz > (limit := int(_MAX_RATE_SYSCTL.read_text())):
        raise UserError(
            f"-F {hz} is above the kernel's limit of {limit}; lower it, or raise "
            "kernel.perf_event_max_sample_rate"
        )


def _open_output(path: str) -> BinaryIO:
    try:
        return open(path, "ab")
    except OSError as error:
        raise UserError(f"cannot write {path!r}: {error.strerror}; give -o another file") from None


def _encode_profile(profile: Profile, format_name: str, max_rows: int) -> bytes:
    if format_name == "json":
        return encode_json(profile)
    if format_name == "pprof":
        return encode_profile(profile)
    if format_name == "text":
        return format_text(profile, max_rows).encode()
    return (render_html if format_name == "html" else format_folded)(profile).encode()
