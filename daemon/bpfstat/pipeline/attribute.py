"""Produces the one table of CPU time: program or hook, owner, cgroup and seconds."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from ..discover.attachments import Attachments
from ..discover.cgroup_index import CgroupIndex
from ..discover.hooks import HookSite
from ..discover.listing import Listing
from ..model.costs import INTERRUPTS, UNKNOWN
from ..rate_limiter import CpuRateLimiter
from .classify import INTERRUPT_CGROUP_ID, ClassifiedSamples
from .hook_shares import Charge, HookShares

_SURPLUS_HALF_LIFE_SECONDS, _MIN_SURPLUS_SECONDS = 5.0, 1e-6


class CostRecord(NamedTuple):
    source: int | str  # a program id or the name of a hook
    owner: str
    cgroup: str
    seconds: float


class Attribution(NamedTuple):
    """What one collection's samples and labels show, for all measurements alike."""

    hook_records: list[CostRecord]
    sampled_seconds: Mapping[int, Mapping[str, float]]  # by program id and cgroup
    get_owner: Callable[[int], str]
    shares: HookShares
    is_sampled: bool
    cgroups_absent: str  # the reason, with its remedy


class Attributor:
    """Names the owners and cgroups of samples."""

    def __init__(
        self, attachments: Attachments, cgroups: CgroupIndex, rate_limiter: CpuRateLimiter
    ) -> None:
        self._attachments, self._cgroups, self._rate_limiter = attachments, cgroups, rate_limiter
        self._shares = HookShares({}, attachments, set())
        self._share_inputs: tuple[int, tuple[HookSite, ...]] | None = None

    def attribute_samples(
        self, listing: Listing, samples: ClassifiedSamples | None, run_rates: Mapping[int, float]
    ) -> Attribution:
        previous_shares, is_sampled = self._shares, samples is not None
        samples = samples or ClassifiedSamples({})
        self._update_shares(listing, samples.known_sites)

        @cache
        def divide_site(site: HookSite) -> dict[Charge, float]:
            """Programs that have just been unloaded were there for a part of the samples."""
            shares = self._shares.divide_site(site, run_rates)
            return shares or previous_shares.divide_site(site, run_rates)

        def get_owner(program_id: int) -> str:
            """A program that its owner has just closed keeps that owner."""
            owner = self._attachments.get_labels(program_id)[0]
            return owner or previous_shares.owners.get(program_id, UNKNOWN)

        cgroups_absent = self._cgroups.get_absence_reason()
        if not is_sampled:
            cgroups_absent = "the sample method is unavailable"
        names = {} if cgroups_absent else self._name_cgroups(samples)
        sampled_seconds = defaultdict[int, defaultdict[str, float]](lambda: defaultdict(float))
        for program_id, cgroup_id, seconds in samples.program_seconds:
            sampled_seconds[program_id][names.get(cgroup_id, UNKNOWN)] += seconds
        hook_records = [
            CostRecord(hook, owner, names.get(cgroup_id, UNKNOWN), seconds * share)
            for site, cgroup_id, seconds in samples.hook_seconds
            for (hook, owner), share in divide_site(site).items()
        ]
        return Attribution(
            hook_records, sampled_seconds, get_owner, self._shares, is_sampled, cgroups_absent
        )

    def _update_shares(self, listing: Listing, known_sites: tuple[HookSite, ...]) -> None:
        inputs = self._attachments.revision, known_sites
        if listing.added:
            self._share_inputs = None
        if inputs != self._share_inputs and self._rate_limiter.is_available():
            with self._rate_limiter.measure():
                self._shares = HookShares(listing.programs, self._attachments, set(known_sites))
            self._share_inputs = inputs

    def _name_cgroups(self, samples: ClassifiedSamples) -> dict[int, str]:
        self._cgroups.register_cgroups(samples.new_cgroups)
        cgroup_ids = {entry[1] for entry in (*samples.program_seconds, *samples.hook_seconds)}
        names = {INTERRUPT_CGROUP_ID: INTERRUPTS}
        with suppress(OSError):
            names |= self._cgroups.get_names(cgroup_ids - {INTERRUPT_CGROUP_ID})
        return names


class RecordBuilder:
    """Distributes one measurement's CPU time of programs over the cgroups of their samples.

    CPU time that comes from run time differs from the sampled time, and arrives at other moments.
    Surplus samples therefore account for later CPU time, and what none accounts for is `UNKNOWN`.
    """

    def __init__(self) -> None:
        self._surplus: dict[int, dict[str, float]] = {}  # seconds by program id and cgroup

    def build_records(
        self, cpu_seconds: Mapping[int, float], attribution: Attribution, elapsed_seconds: float
    ) -> list[CostRecord]:
        """`cpu_seconds` has each program's increase over the last `elapsed_seconds`."""
        decay = 0.5 ** (elapsed_seconds / _SURPLUS_HALF_LIFE_SECONDS)
        records, previous_surplus, self._surplus = list(attribution.hook_records), self._surplus, {}
        for program_id in {*cpu_seconds, *attribution.sampled_seconds, *previous_surplus}:
            new = dict(attribution.sampled_seconds.get(program_id, {}))
            old = {name: n * decay for name, n in previous_surplus.get(program_id, {}).items()}
            if seconds := cpu_seconds.get(program_id):
                owner = attribution.get_owner(program_id)
                parts = _consume_samples(seconds, new, old)
                records += (CostRecord(program_id, owner, *part) for part in parts)
            surplus = {name: new.get(name, 0.0) + old.get(name, 0.0) for name in new | old}
            if surplus := {name: n for name, n in surplus.items() if n > _MIN_SURPLUS_SECONDS}:
                self._surplus[program_id] = surplus
        return records


def _consume_samples(seconds: float, *pools: dict[str, float]) -> Iterator[tuple[str, float]]:
    """Yield cgroups with amounts that add up to `seconds`, taken from `pools` in turn."""
    for pool in pools:
        if available := sum(pool.values()):
            fraction = min(seconds / available, 1.0)
            for cgroup, sampled in pool.items():
                pool[cgroup] -= sampled * fraction
                yield cgroup, sampled * fraction
            seconds -= available
        if seconds < 1e-9:  # The rest is a rounding error.
            return
    yield UNKNOWN, seconds
