"""Notes on what is not being measured, for the log, the landing page and `top`."""

from ..model.costs import Costs
from ..model.reasons import explain_reason
from ..model.snapshot import Snapshot
from ..text import escape_text


def build_method_notes(snapshot: Snapshot) -> list[str]:
    """Return a line for each requested method, selector, filter or function that is inactive."""
    lines = [
        f"the {method} method is unavailable: {explain_reason(reason)}"
        for method, reason in snapshot.unavailable.items()
    ]
    lines += [f"the selector {text} matches no program yet" for text in snapshot.unmatched]
    lines += [f"a filter waits for the cgroup {path}" for path in snapshot.missing_cgroups]
    lines += [f"cannot time {name}: {error}" for name, error in snapshot.function_errors.items()]
    return [escape_text(line) for line in lines]


def build_cost_notes(costs: Costs, with_cgroups: bool = True) -> list[str]:
    """Return a line on what samples miss of the hooks in use, and one if cgroups are unknown."""
    unseen = ", ".join(f"{hook} ({part})" for hook, part in sorted(costs.unseen.items()))
    lines = [f"hook time that samples cannot see: {unseen}"] if unseen else []
    if with_cgroups and costs.cgroups_absent:
        lines.append(f"costs cannot be charged to cgroups: {costs.cgroups_absent}")
    return [escape_text(line) for line in lines]


def build_maps_note(snapshot: Snapshot) -> str:
    """Explain why a snapshot has no maps."""
    if reason := snapshot.maps_unavailable:
        return escape_text(f"maps cannot be read: {explain_reason(reason)}")
    return "no maps have been read; a daemon reads them unless it has --max-maps 0"


def list_limitations(snapshot: Snapshot) -> list[str]:
    """Return the notes on methods, and one on the events that this host cannot count."""
    lines = build_method_notes(snapshot)
    if snapshot.maps_unavailable:
        lines.append(build_maps_note(snapshot))
    if unsupported := [event for event, supported in snapshot.supported.items() if not supported]:
        events = escape_text(", ".join(unsupported))
        lines.append(f"this host cannot count {events}; those series are left out")
    return lines
