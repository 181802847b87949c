"""Reads the memory and entry counts of maps, only before a snapshot."""

import math
import time
from collections.abc import Callable, Collection
from contextlib import nullcontext

from ..config.settings import UNLIMITED, MeasurementConfig
from ..discover.maps.catalog import MapCatalog
from ..model.maps import MapReport
from ..rate_limiter import CpuRateLimiter
from .base import Collector, CollectorContext, Plan

# Shares of one CPU. A task exceeds its share rather than wait over a minute.
_LISTING_SHARE, _COUNTING_SHARE, _SEARCH_SHARE = 0.0015, 0.001, 0.0005
_MAX_DELAY_SECONDS = 60.0
_SEARCH_SECONDS = 0.25  # for each snapshot
_MAX_BUCKETS, _MAX_BUCKETS_UNLIMITED = 1 << 21, 1 << 24  # for each snapshot


def needs_maps(request: MeasurementConfig) -> bool:
    return request.maps and request.max_maps > 0


class _RateLimitedTask(CpuRateLimiter):
    ran_at = 0.0

    def run(self, work: Callable[[], object], limited: bool) -> None:
        """Call `work`, unless `limited` is set and it has exceeded its CPU share."""
        if self.is_available() or not limited:
            self.ran_at = time.monotonic()
            with self.measure() if limited else nullcontext():
                work()


class MapCollector(Collector[MapReport]):
    """Where a reading would exceed its share of a CPU, the last one is repeated with its age."""

    name = "maps"

    def __init__(self, context: CollectorContext) -> None:
        self._catalog = MapCatalog(has_iterators=context.host.kernel is not None)
        self._get_labels = context.host.attachments.get_labels
        self._report: MapReport | None = None
        self._listing, self._counting, self._search = (
            _RateLimitedTask(share, max_delay_seconds=_MAX_DELAY_SECONDS)
            for share in (_LISTING_SHARE, _COUNTING_SHARE, _SEARCH_SHARE)
        )

    @staticmethod
    def is_needed(plan: Plan) -> bool:
        return any(map(needs_maps, plan.measurements.values()))

    def close(self) -> None:
        self._catalog.close()

    def read(self, required: Collection[int] | None) -> MapReport | None:
        return self._report

    def prepare_snapshot(self) -> None:
        """Read the maps now, while the listing has all programs that use bpfstat's own maps."""
        catalog, programs = self._catalog, self._plan.listing.programs
        limited, started_at = self._plan.settings.budget < UNLIMITED, time.monotonic()
        seconds = _SEARCH_SECONDS if limited else math.inf
        buckets = _MAX_BUCKETS if limited else _MAX_BUCKETS_UNLIMITED
        self._listing.run(lambda: catalog.refresh(programs, self._get_owner), limited)
        self._search.run(lambda: catalog.find_holders(seconds), limited)
        self._counting.run(lambda: catalog.count_hash_tables(buckets), limited)
        read_at = min(self._listing.ran_at, self._counting.ran_at)
        self._report = catalog.build_report()._replace(
            read_at=read_at, age_seconds=max(started_at - read_at, 0.0)
        )

    def _get_owner(self, program_id: int) -> str:
        return self._get_labels(program_id)[0]
