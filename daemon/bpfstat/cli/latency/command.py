"""Show a histogram of the runs of BPF programs, or of the calls of functions.

It ends with the command, with --timeout, or on Ctrl-C.
"""

import os
import socket
import sys
from argparse import REMAINDER, ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from ...config.filters import MAX_COMPARISONS
from ...config.functions import Function, parse_functions
from ...config.ranges import make_number_parser
from ...config.scale import BUCKETS, Scale
from ...config.suggestions import parse_number
from ...errors import UserError
from ...model.counters import (
    RECURSION_MISSES,
    RUNS,
    TIME,
    CounterKey,
    CounterKind,
    Counters,
    Method,
    get_per_run,
    get_ratio,
)
from ...model.histogram import Histogram
from ...model.snapshot import ProgramStatus
from ...render.program_notes import describe_missing_histograms
from ...text import escape_text
from ..flags import add_client_flags, add_filter, add_json, add_overhead_settings, add_settings
from ..session import FILTER, Session, build_request, get_command
from .layout import BucketLayout, LatencyResult, format_json, format_text
lazy from ...discover.symbols import locate_symbol

EXAMPLES = """
  bpfstat latency -b xdp_lb --timeout 5000
  bpfstat latency -T vfs_read,vfs_write -n -a -- sleep 5
  bpfstat latency -T libc:malloc -n -p 1234 --filter 'comm == worker'
  bpfstat latency -T do_nanosleep --bucket-range 100 --max-latency 2000 --hide-empty
"""

_HOST_PID_NAMESPACE_INODE = 0xEFFFFFFC  # the same on every kernel


def add_arguments(parser: ArgumentParser) -> None:
    # Without a value, -b is perf's flag for timing functions with BPF, the only method of bpfstat.
    add_settings(parser, "select", nargs="?")
    add_settings(parser, "exclude")
    add = parser.add_argument
    add(
        "--use-bpf", action="store_true", help="accepted for compatibility with perf, like -b alone"
    )
    add(
        "-T",
        "--trace-funcs",
        dest="functions",
        action="append",
        metavar="FUNCTION",
        help="time these kernel functions, or user functions as PATH:SYMBOL",
    )
    add("-p", "--pid", metavar="PIDS", help="only the calls of these processes")
    add(
        "-a",
        "--all-cpus",
        action="store_true",
        help="the calls of all processes, not the command's",
    )
    add("-C", "--cpu", metavar="CPUS", help="only on these CPUs, such as 0,2-3")
    add_filter(parser)
    add(
        "-n",
        "--use-nsec",
        action="store_true",
        help="work in nanoseconds (the default for BPF programs) instead of microseconds",
    )
    parse_positive = make_number_parser(1, 10**12, int)
    add(
        "--bucket-range",
        type=parse_positive,
        metavar="N",
        help="buckets of this width, instead of doubling",
    )
    add(
        "--min-latency",
        type=make_number_parser(0, 10**12, int),
        metavar="N",
        help="where the first bucket ends",
    )
    add("--max-latency", type=parse_positive, metavar="N", help="where the last bucket begins")
    add("--hide-empty", action="store_true", help="leave out the empty buckets")
    add_json(parser, "print one JSON object for each histogram")
    add("--timeout", type=parse_positive, metavar="MS", help="stop after this long")
    add_overhead_settings(parser, default_budget=100)
    add_client_flags(parser)
    add("command", nargs=REMAINDER, metavar="-- COMMAND", help="measure while this runs")


def run(args: Namespace) -> int:
    args.select = [text for text in args.select or () if text is not None]
    args.command = get_command(args)
    if bool(args.select) == bool(args.functions):
        raise UserError("give either -b SEL for BPF programs, or -T FUNCTION for functions")
    if args.select and args.pid:
        raise UserError(f"-p is for functions; for programs write --filter 'pid == {args.pid}'")
    layout = _build_layout(args)
    settings, measurement = build_request(args, events=(), functions=(), scale=layout.scale)
    functions = tuple(map(_resolve_function, parse_functions(args.functions or ())))
    pids = _parse_pids(args.pid) if args.pid else []
    with Session(args, settings, measurement) as session:
        if functions:
            session.update_config(function_filter=measurement.filters.get(FILTER))
            results = _time_functions(session, args, functions, pids)
        else:
            results = _time_programs(session, args)
        format_result, separator = (format_json, "\n") if args.json else (format_text, "\n\n")
        print(separator.join(format_result(result, layout) for result in results), flush=True)
        session.finish_command(terminate=True)
    return session.get_exit_status()


def _build_layout(args: Namespace) -> BucketLayout:
    unit_ns = 1 if args.use_nsec or args.select else 1000
    step, buckets = (args.bucket_range or 0) * unit_ns, BUCKETS
    scale = Scale((args.min_latency or 0) * unit_ns or step or unit_ns, step)
    if args.max_latency:
        if args.max_latency <= (args.min_latency or 0):
            raise UserError("--max-latency must be above --min-latency")
        max_ns = args.max_latency * unit_ns
        last_index = next((n for n in range(buckets - 1) if scale.get_edge(n) >= max_ns), None)
        if last_index is None:
            raise UserError(
                f"--max-latency needs more than {buckets} buckets; widen --bucket-range"
            )
        buckets = last_index + 2
    return BucketLayout(scale, unit_ns, buckets, bool(args.max_latency), args.hide_empty)


def _resolve_function(text: str) -> Function:
    path, _, symbol = text.rpartition(":")
    if not path:
        return Function(text)
    return Function(text, *locate_symbol(path, symbol))


def _parse_pids(text: str) -> list[int]:
    pids = [parse_number(item.strip(), bits=31) or 0 for item in text.split(",")]
    if len(pids) > MAX_COMPARISONS:
        raise UserError(f"-p takes at most {MAX_COMPARISONS} processes; use -a and --filter")
    if not all(os.path.exists(f"/proc/{pid}") for pid in pids):
        raise UserError(f"-p {text!r}: no such process; give the ids of running ones")
    return sorted(set(pids))


def _time_programs(session: Session, args: Namespace) -> list[LatencyResult]:
    session.require_runs()
    session.set_enabled(True)
    session.launch_command(args.command)
    deltas, name = session.measure_until_timeout(args.timeout), FILTER if args.filter else ""
    session.require_matches()
    for note in describe_missing_histograms(map(session.statuses.__getitem__, deltas)):
        print(f"bpfstat: {note}", file=sys.stderr)
    return [_build_result(session.statuses[i], counters, name) for i, counters in deltas.items()]


def _build_result(status: ProgramStatus, counters: Counters, filter_name: str) -> LatencyResult:
    def get_counter(kind: CounterKind, detail: str = "") -> float | None:
        return counters.get(CounterKey(kind, detail, filter_name))

    program, ended_runs = status.program, get_counter(CounterKind.ENDED_RUNS)
    runs, seconds = get_counter(CounterKind.RUNS), get_counter(CounterKind.RUN_SECONDS)
    mean_ns = get_per_run(counters, TIME, filter_name)
    result = LatencyResult(
        program.name, None, runs, seconds, program_id=program.id, mean_ns=mean_ns
    )
    if status.sources.runs is not Method.PROBE:
        return result
    return result._replace(
        histogram=Histogram.from_counters(counters, filter_name),
        dropped=get_counter(CounterKind.DROPPED),
        measured_ratio=(get_counter(CounterKind.MEASURED_RUNS, TIME) or 0.0) / ended_runs
        if ended_runs
        else 1.0,
    )


def _time_functions(
    session: Session, args: Namespace, functions: tuple[Function, ...], pids: Sequence[int]
) -> list[LatencyResult]:
    def attach_probes(pids: Sequence[int]) -> None:
        session.update_config(functions=functions, pids=tuple(pids))
        for name, error in session.snapshot.function_errors.items():
            raise UserError(f"cannot time {name}: {error}")
        session.set_enabled(True)

    follows_command = args.command and not (pids or args.all_cpus or args.cpu)
    if (pids or follows_command) and os.stat(
        "/proc/self/ns/pid"
    ).st_ino != _HOST_PID_NAMESPACE_INODE:
        raise UserError(
            "process ids in this container are not the kernel's; use -a, perhaps with "
            "--filter 'comm == NAME', or run in the host's PID namespace"
        )
    if follows_command:
        name = escape_text(args.command[0])
        print(
            f"bpfstat: timing only the process of {name}; -a has its children too", file=sys.stderr
        )
        _launch_paused(session, args.command, lambda pid: attach_probes([pid]))
    else:
        attach_probes(pids)
        session.launch_command(args.command)
    session.measure_until_timeout(args.timeout)
    results = []
    for function in functions:
        totals = session.snapshot.functions[function.name]
        histogram = Histogram.from_counters(totals)
        result = LatencyResult(function.name, histogram, totals[RUNS], histogram.seconds)
        result = result._replace(mean_ns=get_ratio(histogram.seconds * 1e9, histogram.count))
        dropped = totals[CounterKey(CounterKind.DROPPED)] if args.filter else None
        results.append(result._replace(dropped=dropped, skipped=totals[RECURSION_MISSES]))
    return results


def _launch_paused(session: Session, argv: Sequence[str], prepare: Callable[[int], None]) -> None:
    """Call `prepare` with the command's process id, before its first instruction."""
    parent_end, child_end = socket.socketpair()

    def wait_for_parent() -> None:
        parent_end.close()
        child_end.send(b"%d" % os.getpid())
        if not child_end.recv(1):
            os._exit(1)

    def launch_command() -> None:
        with child_end:
            session.launch_command(argv, before_exec=wait_for_parent)

    # Popen blocks until the exec, so it runs in another thread.
    with ThreadPoolExecutor(1) as pool, parent_end:
        future = pool.submit(launch_command)
        if pid := parent_end.recv(16):
            prepare(int(pid))
            parent_end.send(b"!")
    future.result()
