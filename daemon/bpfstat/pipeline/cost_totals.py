"""One measurement's CPU time by hook, by owner and by cgroup: sums over the same records."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping

from ..model.costs import OTHER, Costs, Part
from .attribute import Attribution, CostRecord
from .top_n import CostRanking

MAX_OWNER_SERIES, MAX_CGROUP_SERIES = 90, 100
_RETENTION_SECONDS = 3600.0  # An idle series stays this long, so that it continues after a restart.
_CHALLENGERS_PER_SERIES = 4


class CostTotals:
    def __init__(self) -> None:
        self._hooks = defaultdict[str, float](float)
        self._owners = CappedCounters[tuple[str, Part]](MAX_OWNER_SERIES, lambda k: (OTHER, k[1]))
        self._cgroups = CappedCounters[tuple[str, str]](MAX_CGROUP_SERIES, lambda _: (OTHER, OTHER))

    def add_records(
        self,
        records: Iterable[CostRecord],
        process_seconds: Mapping[str, float],
        attribution: Attribution,
        now: float,
    ) -> None:
        by_owner = defaultdict[tuple[str, Part], float](float)
        by_cgroup = defaultdict[tuple[str, str], float](float)
        if attribution.is_sampled:
            # A series starts at 0 and lasts as long as its owner, so its first cost is an increase.
            by_owner.update(dict.fromkeys(attribution.shares.series, 0.0))
            for hook in attribution.shares.visible_hooks:
                self._hooks[hook] += 0.0
        for source, owner, cgroup, seconds in records:
            if isinstance(source, str):
                self._hooks[source] += seconds
            by_owner[owner, Part.HOOKS if isinstance(source, str) else Part.PROGRAMS] += seconds
            by_cgroup[cgroup, owner] += seconds
        by_owner.update({(owner, Part.PROCESS): n for owner, n in process_seconds.items()})
        self._owners.add(by_owner, now)
        self._cgroups.add({} if attribution.cgroups_absent else by_cgroup, now)

    def get_costs(self, attribution: Attribution | None) -> Costs:
        """Omit the totals that nothing increments, because a flat counter would mean no cost."""
        if not attribution:
            return Costs(cgroups_absent="attribution has failed; see the log")
        owners, cgroups_absent = dict(self._owners.totals), attribution.cgroups_absent
        if not attribution.is_sampled:
            owners = {labels: n for labels, n in owners.items() if labels[1] is not Part.HOOKS}
            return Costs(owners=owners, cgroups_absent=cgroups_absent)
        cgroups = {} if cgroups_absent else dict(self._cgroups.totals)
        return Costs(dict(self._hooks), owners, cgroups, attribution.shares.unseen, cgroups_absent)


class CappedCounters[Labels: Hashable]:
    """Costs of labels beyond `cap` are added to the series that `get_overflow_labels` returns.

    An evicted series is dropped, because moving its total would look like a burst of cost.
    """

    def __init__(self, cap: int, get_overflow_labels: Callable[[Labels], Labels]) -> None:
        self._cap, self._get_overflow_labels = cap, get_overflow_labels
        self._ranking, self._admitted = CostRanking[Labels](), set[Labels]()
        self._updated_at: dict[Labels, float] = {}
        self.totals: dict[Labels, float] = {}

    def add(self, costs: Mapping[Labels, float], now: float) -> None:
        self._ranking.decay_costs(now)
        for labels, updated_at in list(self._updated_at.items()):
            if now - updated_at > _RETENTION_SECONDS:
                self._remove_series(labels)
        for labels, seconds in costs.items():
            self._ranking.add_cost(labels, seconds)
        if challengers := [labels for labels in costs if labels not in self._admitted]:
            top = self._ranking.select_top(self._cap, self._admitted, challengers)
            for labels in self._admitted - top:
                self._remove_series(labels)
            self._admitted = top
            self._ranking.truncate_items(top, self._cap * _CHALLENGERS_PER_SERIES)
        for labels, seconds in costs.items():
            series = labels if labels in self._admitted else self._get_overflow_labels(labels)
            self.totals[series] = self.totals.get(series, 0.0) + seconds
            self._updated_at[series] = now
        if not self.totals:
            self._ranking, self._admitted = CostRanking(), set()

    def _remove_series(self, labels: Labels) -> None:
        self._admitted.discard(labels)
        self._ranking.remove_item(labels)
        del self.totals[labels], self._updated_at[labels]
