"""Ranks keys by recent cost, to choose those that get a series of their own."""

from collections.abc import Collection, Hashable

_HALF_LIFE_SECONDS, _DECAY_PERIOD_SECONDS = 600.0, 10.0
# A challenger replaces an incumbent only if it exceeds the incumbent's cost by this factor and
# margin, so that bursts do not swap series back and forth.
_INCUMBENT_FACTOR, _INCUMBENT_MARGIN_SECONDS = 2.0, 0.002


class CostRanking[Item: Hashable]:
    def __init__(self) -> None:
        self._costs: dict[Item, float] = {}
        self._decayed_at: float | None = None

    def add_cost(self, item: Item, seconds: float) -> None:
        self._costs[item] = self._costs.get(item, 0.0) + seconds

    def remove_item(self, item: Item) -> None:
        self._costs.pop(item, None)

    def truncate_items(self, kept: Collection[Item], limit: int) -> None:
        """Forget all but the items in `kept` and the `limit` most expensive others."""
        top = self.select_top(limit, (), [item for item in self._costs if item not in kept])
        self._costs = {
            item: cost for item, cost in self._costs.items() if item in top or item in kept
        }

    def decay_costs(self, now: float) -> None:
        if self._decayed_at is None:
            self._decayed_at = now
        elif (elapsed := now - self._decayed_at) >= _DECAY_PERIOD_SECONDS:
            factor, self._decayed_at = 0.5 ** (elapsed / _HALF_LIFE_SECONDS), now
            self._costs = {item: cost * factor for item, cost in self._costs.items()}

    def select_top(
        self, limit: int, incumbents: Collection[Item], challengers: Collection[Item]
    ) -> set[Item]:
        """Return at most `limit` items. Of equal ones, the earlier in its collection wins."""
        scores = {
            item: self._costs.get(item, 0.0) * _INCUMBENT_FACTOR + _INCUMBENT_MARGIN_SECONDS
            for item in incumbents
        }
        scores |= {item: self._costs.get(item, 0.0) for item in challengers}
        return set(sorted(scores, key=scores.__getitem__, reverse=True)[: max(limit, 0)])
