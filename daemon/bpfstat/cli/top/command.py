"""Show a live table of what each program costs.

On a terminal, ? lists the keys. Into a pipe or a file, it prints a table at each refresh.
"""

import os
import signal
import sys
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from itertools import islice

from ...config.daemon import OPTIONS
from ...config.ranges import make_number_parser
from ...errors import UserError
from ...service.signals import Signals
from ...text import escape_text
from ..flags import add_client_flags, add_json, add_overhead_settings, add_settings
from .feed import Feed, SnapshotSource
from .maps import format_maps_json, format_maps_text
from .report import format_json, format_text
from .view import GROUPINGS, SORT_KEYS, View
lazy from .local import LocalSource
lazy from .remote import RemoteSource
lazy from .terminal import run_interactive

EXAMPLES = """
  bpfstat top                            every program, without probing any
  bpfstat top --by owner                 each agent's programs, hooks and processes
  bpfstat top -b 'cil_*'                 with exact runs, cycles and instructions of these
  bpfstat top --url localhost:10435      from a running daemon, without privileges
  bpfstat top -n 1 --sort runs | head
  bpfstat top -n 1 --json | jq '.programs[0]'
"""

_LOCAL_OPTIONS = (
    "select", "exclude", "events", "budget", "raw", "isolated_cpus", "sample_counters",
)  # fmt: skip


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "-I",
        "--interval",
        type=make_number_parser(200, 3_600_000, int),
        default=1000,
        metavar="MS",
        help="how often to refresh (default: 1000)",
    )
    parser.add_argument(
        "-n",
        "--count",
        type=make_number_parser(1, 10**9, int),
        metavar="N",
        help="stop after N refreshes",
    )
    parser.add_argument(
        "--by",
        type=str.lower,
        choices=GROUPINGS,
        default="program",
        help="sum costs by owner, or by the cgroup that is charged (default: program)",
    )
    parser.add_argument(
        "--sort",
        type=str.lower,
        choices=tuple(SORT_KEYS),
        default="cpu",
        help="the column to sort by (default: cpu)",
    )
    parser.add_argument(
        "--search",
        default="",
        metavar="TEXT",
        help="show only programs with these words in their id, name, type, owner or attach point",
    )
    parser.add_argument("--maps", action="store_true", help="show the memory and fill of maps")
    add_json(parser, "print one object per refresh")
    add_settings(parser, "select", "exclude", "events")
    add_overhead_settings(parser, default_budget=1)
    parser.add_argument(
        "--url",
        help="read a daemon, at [http[s]://][USER@]HOST[:PORT][/PATH]; "
        "the password comes from $BPFSTAT_PASSWORD",
    )
    parser.add_argument("--cacert", metavar="FILE", help="with --url: trust this authority (PEM)")
    parser.add_argument("--cert", metavar="FILE", help="with --url: a client certificate (PEM)")
    parser.add_argument("--key", metavar="FILE", help="its key, unless that is in the same file")
    add_settings(parser, "sample_counters")
    add_client_flags(parser)


def run(args: Namespace) -> int:
    view = View(args.sort, search=escape_text(args.search), by=args.by, maps=args.maps)
    with ExitStack() as stack:
        signals = stack.enter_context(Signals(signal.SIGINT, signal.SIGTERM, signal.SIGHUP))
        feed = Feed(_open_source(args, stack), args.interval / 1000)
        if _is_interactive() and not args.json:
            run_interactive(feed, view, signals.fd, args.count)
        else:
            text_formatter = format_maps_text if args.maps else format_text
            json_formatter = format_maps_json if args.maps else format_json
            for frame in islice(feed.iter_frames(stop_fd=signals.fd), args.count):
                print((json_formatter if args.json else text_formatter)(frame, view), flush=True)
    return 0


def _is_interactive() -> bool:
    return os.isatty(0) and sys.stdout.isatty() and os.environ.get("TERM", "dumb") != "dumb"


def _open_source(args: Namespace, stack: ExitStack) -> SnapshotSource:
    """Import only the source that is used, so that --url works without libbpf."""
    if args.url is None:
        if args.cacert or args.cert or args.key:
            raise UserError("--cacert, --cert and --key are for reading a daemon; add --url")
        needs_maps = args.maps or (_is_interactive() and not args.json)
        return stack.enter_context(LocalSource(args, maps=needs_maps))
    if args.socket is not None:
        raise UserError("--url and --socket both name a daemon; drop one")
    for name in _LOCAL_OPTIONS:
        if getattr(args, name):
            flag = OPTIONS[name].flags[0]
            raise UserError(f"with --url the daemon does the measuring; give {flag} to the daemon")
    return RemoteSource(args.url, args.cacert, args.cert, args.key)
