"""Compare the cost per run in two results of `bpfstat stat -j --per-program`.

Programs are matched by name, and by type and owner where they share one. The exit status is 1
if --fail-above fails, and 2 if the files cannot be compared. Two results of
`bpfstat profile --format json` give the lines, helpers and maps that changed.
"""

import math
import re
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from fnmatch import fnmatchcase

from ...config.ranges import make_percentage_parser
from ...config.suggestions import format_suggestion
from ...errors import UserError
from ...model.counters import TIME
from ...render.program_notes import format_name_list
from ...text import escape_text
from ..flags import add_settings
from .changes import MIN_RUNS, Change, find_changes
from .profiles import compare_profiles, is_profile, parse_profile
from .saved import EXIT_UNUSABLE, SUM, SavedLine, read_result, read_text
from .table import format_comparison_table, format_title

EXAMPLES = """
  bpfstat stat -b 'lb_*' --per-program -j -r 5 -o old.json -- ./load-test     and later, new.json
  bpfstat compare old.json new.json
  bpfstat compare old.json new.json -e instructions --fail-above 5%
  bpfstat compare old.json new.json -e time --fail-above 25% --allow-missing 'lb_debug_*'
"""


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("old", metavar="OLD", help="the earlier result")
    parser.add_argument("new", metavar="NEW", help="the later result, or - for standard input")
    add_settings(
        parser,
        "events",
        help="compare only these, by their names in the files; `time` is either clock",
    )
    parser.add_argument(
        "--fail-above",
        type=make_percentage_parser(0, 1_000_000),
        metavar="PERCENT",
        help="fail if a cost per run has risen by more than this, or if that cannot be determined",
    )
    parser.add_argument(
        "--allow-missing",
        action="append",
        metavar="GLOB",
        help="with --fail-above, these programs (or owner:NAME) may lack a cost or have few runs",
    )


def run(args: Namespace) -> int:
    if args.old == args.new == "-":
        raise UserError("standard input can be only one of the two; name a file", EXIT_UNUSABLE)
    files = [(path, read_text(path)) for path in (args.old, args.new)]
    if any(is_profile(text) for _, text in files):
        profiles = [parse_profile(*file) for file in files]
        if args.events or args.allow_missing or args.fail_above is not None:
            raise UserError(
                "-e, --fail-above and --allow-missing need the counts of `bpfstat stat -j`; "
                "leave them out for profiles",
                EXIT_UNUSABLE,
            )
        sys.stdout.buffer.write(f"{compare_profiles(*profiles)}\n".encode())
        return 0
    old, new = (read_result(*file) for file in files)
    has_limit = args.fail_above is not None
    _validate_lines(old + new, has_limit)
    changes = _find_shared_changes(old, new, _split_lists(args.events))
    limit, allowed = args.fail_above if has_limit else math.inf, _split_lists(args.allow_missing)

    verdicts, over_limit, missing = [], set(), set()
    for change in changes:
        fails, comment = change.evaluate(limit)
        gap = change.gap
        if fails:
            over_limit.add(format_title(change))
        if gap and has_limit and change.is_required:
            if _is_allowed(change, allowed):
                gap += " (allowed)"
            else:
                fails = True
                missing.add(format_title(change))
        # Few programs ever have a page fault or a migration, so rows of zeros are left out.
        is_zero = change.costs and not any(cost.per_run for cost in change.costs)
        if args.events or change.event == TIME or not is_zero or (fails and change.percent is None):
            verdicts.append((change, "FAIL: " * fails + "; ".join(filter(None, (comment, gap)))))
    sys.stdout.buffer.write(f"{format_comparison_table(verdicts)}\n".encode())
    sys.stdout.flush()
    if over_limit:
        message = f"rose by more than {limit:g}%, or too noisy to tell"
        print(f"bpfstat: {message}: {format_name_list(sorted(over_limit))}", file=sys.stderr)
    if missing:
        print(
            f"bpfstat: cannot compare {format_name_list(sorted(missing))}; each program of OLD "
            f"needs {MIN_RUNS} measured runs in both files, unless --allow-missing names it",
            file=sys.stderr,
        )
    return 1 if over_limit or missing else 0


def _validate_lines(lines: Sequence[SavedLine], has_limit: bool) -> None:
    if len({line.raw for line in lines if line.count}) > 1:
        raise UserError("only a part was measured with --raw; measure both alike", EXIT_UNUSABLE)
    if has_limit and any(line.prog_name == SUM for line in lines):
        raise UserError(
            "--fail-above cannot tell whether a sum lacks a program; "
            "save both results with --per-program",
            EXIT_UNUSABLE,
        )


def _find_shared_changes(
    old: list[SavedLine], new: list[SavedLine], names: list[str]
) -> list[Change]:
    """Return the changes in the events `names`, or in all. Raise if the files share no cost."""
    changes = list(find_changes(old, new))
    if not (shared := {change.event for change in changes if change.percent is not None}):
        gaps = format_name_list(sorted({f"{format_title(c)}: {c.gap}" for c in changes}))
        raise UserError(
            f"no program has a cost per run for the same event in both files ({gaps}); "
            "save both with --per-program, with the programs under load",
            EXIT_UNUSABLE,
        )
    events = dict.fromkeys(TIME if name in ("cpu-clock", "task-clock") else name for name in names)
    for name in sorted(events.keys() - shared):
        remedy = escape_text(format_suggestion(name, sorted(shared)))
        raise UserError(f"no program has {name!r} in both files; {remedy}", EXIT_UNUSABLE)
    return list(find_changes(old, new, list(events))) if events else changes


def _split_lists(lists: Sequence[str] | None) -> list[str]:
    # A comma between slashes belongs to its event.
    split = (re.findall(r"(?:/[^/]*/|[^,])+", text) or [""] for text in lists or ())
    return [item.strip() for items in split for item in items]


def _is_allowed(change: Change, globs: Sequence[str]) -> bool:
    return any(
        {f"owner:{owner}" for owner in change.owners} == {glob} or fnmatchcase(change.program, glob)
        for glob in globs
    )
