"""Test which features this host supports, and suggest remedies for the rest.

It experiments only on an empty program of its own. The exit status is 1 if nothing can be measured.
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence

from ...config.events import parse_events
from ...discover import access
from ...model.counters import Method
from ..flags import add_json, add_settings
from .layout import Check, Verdict, format_json, format_text
lazy from . import events, guards, host, methods

EXAMPLES = """
  bpfstat doctor
  bpfstat doctor -e LLC-load-misses,r01c2      try these events
  bpfstat doctor --json | jq '.checks[] | select(.verdict != "ok")'
"""


def add_arguments(parser: ArgumentParser) -> None:
    add_settings(
        parser, "events", help="the events to test, by perf's names (default: common ones)"
    )
    add_json(parser, "print one object")
    add_settings(parser, "log_level")


def run(args: Namespace) -> int:
    groups = parse_events(args.events or events.DEFAULT_EVENTS)
    access.raise_limits()
    listing = host.check_listing()
    has_access = listing.verdict is Verdict.OK
    method_checks = methods.check_methods() if has_access else methods.list_skipped_checks()
    working = [check.name for check in method_checks if check.verdict is Verdict.OK]
    sections = {
        "host": [*host.check_kernel(), listing],
        "methods": method_checks,
        "events": [
            *events.check_events(groups),
            *([] if args.events else [events.check_tracepoints()]),
        ],
        "crash guards": guards.check_active_guards(),
        "privileges": list(host.check_privileges()),
        "limits": list(host.check_limits()),
    }
    summary, usable = _format_summary(listing, working), bool(working)
    print(format_json(sections, summary, usable) if args.json else format_text(sections, summary))
    return 0 if usable else 1


def _format_summary(listing: Check, working: Sequence[str]) -> str:
    if not working:
        return f"bpfstat can measure nothing here: {listing.remedy or 'see the methods above'}."
    features = {
        "run counts and run time": (Method.KERNEL, Method.PROBE),
        "sampled CPU time": (Method.SAMPLE,),
        "per-run events and histograms": (Method.PROBE,),
    }
    available = [feature for feature, sources in features.items() if set(sources) & set(working)]
    missing = [feature for feature in features if feature not in available]
    suffix = f" Not: {'; '.join(missing)}." if missing else ""
    return f"Available here: {'; '.join(available)}.{suffix}"
