"""Reads how many events the links of kprobe programs have lost."""

from bpfskel import loaded
from bpfskel.links import get_link_info

from ..discover.resource_errors import suppress_unless_resource_error
from ..model.counters import LINK_MISSES, add_counters
from .base import CollectorContext, PolledCollector, ProgramCounters


class LinkMissCollector(PolledCollector[ProgramCounters]):
    name = "link_misses"

    def __init__(self, context: CollectorContext) -> None:
        self._totals: dict[int, int | None] = {}  # by link id; None if the link has no such count

    def poll(self) -> ProgramCounters:
        """Return the new misses of each program whose links count them, even if there are none."""
        increases = ProgramCounters()
        has_kprobes = any(p.type == "kprobe" for p in self._plan.listing.programs.values())
        link_ids = loaded.iter_ids(loaded.ObjectKind.LINK) if has_kprobes else ()
        totals = {link_id: self._totals.get(link_id, 0) for link_id in link_ids}
        for link_id, previous in totals.items():
            if previous is not None:
                with (
                    suppress_unless_resource_error(),
                    loaded.open_by_id(loaded.ObjectKind.LINK, link_id) as link,
                ):
                    info = get_link_info(link.fd)
                    totals[link_id] = info.misses
                    if info.misses is not None:
                        counters = increases.setdefault(info.program_id, {})
                        add_counters(counters, {LINK_MISSES: info.misses - previous})
        self._totals = totals
        return increases
