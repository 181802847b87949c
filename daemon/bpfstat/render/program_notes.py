"""Notes on programs that have no probe or no run count, grouped by reason."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from ..model.counters import Method
from ..model.program import Program
from ..model.reasons import explain_reason
from ..model.snapshot import ProgramStatus, Row
from ..text import escape_text

_MAX_NAMES, _MAX_NAMES_BELOW_TABLE = 3, 10
_TRACING_TYPES = {"kprobe", "tracepoint", "raw_tracepoint", "tracing", "lsm"}
_FALLBACKS = {
    Method.KERNEL: "only runs and time, from kernel statistics",
    Method.SAMPLE: "only CPU time, from samples",
    None: "nothing",
}

type _Gap = tuple[str, Program, str]  # what is missing, for which program, and the explanation


def build_program_notes(rows: Iterable[Row]) -> list[str]:
    """Return a line for each reason why loaded programs have no probe or no run count."""
    gaps = [
        (prefix, status.program, explain_reason(reason))
        for row in rows
        for status in row.members
        for prefix, reason in (
            ("no probe on", status.unprobed),
            ("no runs or time per run for", status.runs_absent),
        )
        if status.loaded and reason
    ]
    return _group_by_reason(gaps, _MAX_NAMES_BELOW_TABLE)


def describe_gaps(statuses: Iterable[ProgramStatus], has_fallback: bool = True) -> str:
    """Return one line on what cannot be counted, which is empty if every program is probed.

    `has_fallback` is False if run statistics and samples cannot replace a probe, as with a filter.
    """
    gaps: list[_Gap] = []
    for status in statuses:
        program, method = status.program, status.sources.best
        if status.runs_absent:
            method = status.sources.cpu and Method.SAMPLE
            gaps.append(("no count of runs for", program, explain_reason(status.runs_absent)))
        # The counters of an unloaded program come from a method that its status no longer names.
        if status.unprobed and method is not Method.PROBE and (status.loaded or method):
            suffix = f"; counting {_FALLBACKS[method if has_fallback else None]}"
            gaps.append(("no probe on", program, status.unprobed.explanation + suffix))
    return ". ".join(_group_by_reason(gaps))


def describe_missing_histograms(statuses: Iterable[ProgramStatus]) -> list[str]:
    """Return a line for each reason why programs have no probe."""
    return _group_by_reason(
        ("no histogram of", s.program, s.unprobed.explanation if s.unprobed else "it has no probe")
        for s in statuses
        if s.sources.runs is not Method.PROBE
    )


def describe_hooks(statuses: Iterable[ProgramStatus]) -> str:
    """Return one line if a program's hook can cost as much as the program, and otherwise ""."""
    names = [format_name_and_id(s.program) for s in statuses if s.program.type in _TRACING_TYPES]
    if not names:
        return ""
    return (
        f"these values exclude the kernel's time in the hooks of {format_name_list(names)}; "
        "`bpfstat top` includes such hooks"
    )


def format_name_and_id(program: Program) -> str:
    """The name alone is ambiguous, since programs can share one."""
    return f"{escape_text(program.name) or '(unnamed)'} (id {program.id})"


def format_name_list(names: Sequence[str], max_names: int = _MAX_NAMES) -> str:
    suffix = f" and {len(names) - max_names:,} more" if len(names) > max_names else ""
    return escape_text(", ".join(names[:max_names])) + suffix


def _group_by_reason(gaps: Iterable[_Gap], max_names: int = _MAX_NAMES) -> list[str]:
    groups = defaultdict[tuple[str, str], list[str]](list)
    for prefix, program, explanation in gaps:
        groups[prefix, explanation].append(format_name_and_id(program))
    return [
        f"{prefix} {format_name_list(names, max_names)}: {escape_text(explanation)}"
        for (prefix, explanation), names in groups.items()
    ]
