"""Count events inside BPF programs, as `perf stat -b` does.

Counting lasts until the command ends, or else until Ctrl-C, --timeout or --interval-count.
It covers all CPUs and all tasks. The result goes to standard error.
"""

import os
from argparse import REMAINDER, ArgumentParser, ArgumentTypeError, Namespace
from contextlib import ExitStack

from ... import cpus
from ...config.ranges import make_number_parser
from ...model.counts import DROPPED, Scope
from ..flags import add_client_flags, add_filter, add_overhead_settings, add_settings
from ..session import FILTER, Session, build_request
from . import options
from .control import Control
from .printer import Printer
from .report import Reporter
from .timing import StatRunner

EXAMPLES = """
  bpfstat stat -b xdp_lb --timeout 5000
  bpfstat stat -b 244 -e cycles,instructions -I 1000 -x,
  bpfstat stat -b 'cil_*' --per-program -j -r 5 -o new.json -- ./load-test
"""

_MAX_MILLISECONDS = 2**31 - 1


def _parse_descriptor(text: str) -> int:
    """Check a descriptor now, before bpfstat opens one that could take the same number."""
    try:
        os.fstat(fd := int(make_number_parser(0, 2**31 - 1, int)(text)))
    except OSError:
        raise ArgumentTypeError(f"descriptor {text} is not open; open it in the shell") from None
    return fd


def _parse_control_spec(text: str) -> list[int] | list[str]:
    kind, _, names = text.partition(":")
    endpoints = names.removesuffix(",").split(",")
    if kind not in ("fd", "fifo") or len(endpoints) > 2 or not all(endpoints):
        raise ArgumentTypeError(f"{text!r} is neither fifo:CTL[,ACK] nor fd:CTL[,ACK]")
    return [_parse_descriptor(endpoint) for endpoint in endpoints] if kind == "fd" else endpoints


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s -b SEL [options] [-- COMMAND ...]"
    add, parse_ms = parser.add_argument, make_number_parser(0, _MAX_MILLISECONDS, int)

    def add_switch(*names: str, help: str) -> None:
        add(*names, action="store_true", help=help)

    add_settings(parser, "select", "exclude")
    add_settings(parser, "events", default_text="perf's, and runs")
    add("-d", "--detailed", action="count", default=0, help="add cache events; up to three times")
    add_switch("--per-program", help="a row for each program, instead of their sum")
    add_switch("-a", "--all-cpus", help="count on all CPUs, which is the default")
    add_switch("-A", "--no-aggr", help="a row for each CPU")
    add("-C", "--cpu", metavar="LIST", help="count only on these CPUs, such as 0,2-3")

    add("-I", "--interval-print", type=parse_ms, metavar="MS", help="print at this interval")
    add(
        "--interval-count",
        type=make_number_parser(0, 2**31 - 1, int),
        metavar="N",
        help="stop after N",
    )
    add_switch("--summary", help="with -I, print the totals too")
    add_switch("--no-csv-summary", help="with -x, do not mark the totals with `summary`")
    add("--timeout", type=parse_ms, metavar="MS", help="stop, and end the command, after MS")
    add(
        *("-D", "--delay"),
        type=make_number_parser(-1, _MAX_MILLISECONDS, int),
        default=0,
        metavar="MS",
        help="start counting MS after the command; -1 waits for --control",
    )
    add(
        "--control",
        type=_parse_control_spec,
        metavar="SPEC",
        help="fifo:CTL[,ACK] or fd:CTL[,ACK]: take `enable` and `disable` on CTL, answer on ACK",
    )
    add(
        *("-r", "--repeat"),
        type=make_number_parser(0, 10_000, int),
        default=1,
        metavar="N",
        help="measure N times, and print the mean and its standard error; 0 repeats for ever",
    )

    add("-x", "--field-separator", metavar="SEP", help="print CSV with this separator")
    add_switch("-j", "--json-output", "--json", help="print a JSON object on each line")
    add("-o", "--output", metavar="FILE", help="print to this file")
    add_switch("--append", help="add to that file")
    add("--log-fd", type=_parse_descriptor, metavar="N", help="print to this descriptor")
    add("-B", "--big-num", action="store_true", default=None, help="group digits (the default)")
    add("--no-big-num", dest="big_num", action="store_false", help="do not group digits")
    add("--scale", action="store_true", default=True, help="scale partial counts (the default)")
    add("--no-scale", dest="scale", action="store_false", help="print only what was measured")
    add_filter(parser)
    add_overhead_settings(parser, default_budget=100)
    add_client_flags(parser)
    add("command", nargs=REMAINDER, metavar="COMMAND", help="count while this runs")


def run(args: Namespace) -> int:
    options.validate_args(args)
    groups = options.get_event_groups(args)
    overrides = {"per_cpu": args.no_aggr, "scale": None, "labels": args.json_output}
    settings, measurement = build_request(args, events=groups, **overrides)
    cpu_ids, filter_name = measurement.cpus, FILTER if measurement.filters else ""
    row_cpus = sorted(cpu_ids or cpus.get_online_cpus()) if args.no_aggr else [None]
    reporter = Reporter(
        [event for group in groups for event in group] + [DROPPED] * bool(filter_name),
        [Scope(cpu, some_cpus=cpu_ids is not None, filter=filter_name) for cpu in row_cpus],
        args.per_program,
        args.scale,
    )
    with ExitStack() as stack:
        control = Control(args.control or (), stack)
        session = stack.enter_context(Session(args, settings, measurement))
        if not session.signal:
            printer = stack.enter_context(
                Printer(args, options.create_layout(args), reporter, session)
            )
            StatRunner(args, session, control, printer).run()
    return session.get_exit_status()
