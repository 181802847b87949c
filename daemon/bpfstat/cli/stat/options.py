"""Checks the flags of `stat` against each other, and derives events and a layout from them."""

import locale
import logging
from argparse import Namespace
from contextlib import suppress

from ...config import pmus
from ...config.event import Group
from ...config.events import parse_events
from ...errors import UserError
from ..session import BAD_FLAGS, get_command
from .layout import CsvLayout, JsonLayout, StatLayout, TextLayout

log = logging.getLogger(__name__)

BAD_EVENT = 129  # as in perf

_STALL_EVENTS = ("stalled-cycles-frontend", "stalled-cycles-backend")
_DETAILED_EVENTS = (
    "L1-dcache-loads,L1-dcache-load-misses,LLC-loads,LLC-load-misses",
    "L1-icache-loads,L1-icache-load-misses,dTLB-loads,dTLB-load-misses,iTLB-loads,iTLB-load-misses",
    "L1-dcache-prefetches,L1-dcache-prefetch-misses",
)


def validate_args(args: Namespace) -> None:
    interval, csv = args.interval_print, args.field_separator is not None
    conflicts = {
        "select the programs to count with -b; `bpfstat list` shows them": not args.select,
        "--interval-count needs an interval; add -I MS": args.interval_count and not interval,
        "--timeout conflicts with -I; use --interval-count": args.timeout and interval,
        "--timeout is too short; give at least 10 ms": 0 < (args.timeout or 0) < 10,
        "-o and --log-fd both name the output; drop one": args.output and args.log_fd,
        "-x and -j both name the layout; drop one": csv and args.json_output,
        "CSV never groups digits; drop -B or -x": csv and args.big_num,
        "-o needs a file name, or - for standard error": args.output == "",
        "-x needs a separator, as in -x,": args.field_separator == "",
    }
    for message, is_violated in conflicts.items():
        if is_violated:
            raise UserError(message, BAD_FLAGS)
    if 0 < (args.timeout or 0) < 100:
        log.warning("a --timeout below 100 ms sees few runs, so expect noise")


def should_time_command(args: Namespace) -> bool:
    """Return whether perf would count per task. It then uses task-clock and prints CPU times."""
    return bool(get_command(args)) and not args.all_cpus


def get_event_groups(args: Namespace) -> tuple[Group, ...]:
    details = _DETAILED_EVENTS[: args.detailed]
    try:
        if args.events:
            return parse_events([*args.events, *details])
        return parse_events([*_list_default_events(args), *details, "runs"])
    except UserError as error:
        raise UserError(str(error), BAD_EVENT) from None


def create_layout(args: Namespace) -> StatLayout:
    repeated = args.repeat > 1
    if args.json_output:
        return JsonLayout(repeated, bool(args.raw))
    if args.field_separator:
        separator = "\t" if args.field_separator == r"\t" else args.field_separator
        return CsvLayout(separator, args.summary and not args.no_csv_summary, repeated)
    with suppress(locale.Error):  # ssh often names a locale that the host lacks
        locale.setlocale(locale.LC_NUMERIC, "")
    return TextLayout(",".join(args.select), args.big_num is not False, repeated)


def _list_default_events(args: Namespace) -> list[str]:
    cores = [pmu for pmu in pmus.discover_pmus().values() if pmu.is_core]
    return [
        "task-clock" if should_time_command(args) else "cpu-clock",
        "context-switches,cpu-migrations,page-faults,cycles",
        *(stall for stall in _STALL_EVENTS if any(stall in pmu.aliases for pmu in cores)),
        "instructions,branches,branch-misses",
    ]
