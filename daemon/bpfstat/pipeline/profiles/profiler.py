"""Gives the stacks of each interval to the measurements that keep a profile."""

from collections.abc import Collection

from ...discover.listing import Listing
from ...model.counters import TIME
from ..attribute import Attribution
from ..classify import ClassifiedSamples
from ..measurement import ActiveMeasurement
from .symbolizer import Symbolizer


class Profiler:
    def __init__(self) -> None:
        self._symbolizer = Symbolizer()

    def record(
        self,
        measurements: Collection[ActiveMeasurement],
        listing: Listing,
        samples: ClassifiedSamples | None,
        attribution: Attribution | None,
        seconds: float,
        gap: str,
    ) -> None:
        """Each stack is symbolized once, however many measurements record it."""
        if active := {m: m.recording for m in measurements if m.recording and m.is_enabled}:
            if any(measurement.config.catch_new_programs for measurement in active):
                self._symbolizer.preload(listing.added)
            programs = {**listing.programs, **{program.id: program for program in listing.removed}}
            hits = samples and samples.hits[TIME]
            stacks = self._symbolizer.symbolize_stacks(hits, programs) if hits else {}
            for measurement, recording in active.items():
                allowed = recording.filter_stacks(stacks, measurement.selection.may_be_hidden)
                recording.add(allowed, seconds, gap)
                if attribution:
                    recording.add_hooks(attribution)
        for measurement in measurements:
            if measurement.recording:
                measurement.recording.forget_programs(listing.removed)
        self._symbolizer.forget_programs(listing.removed)
        if self._symbolizer.has_expired:
            self._symbolizer = Symbolizer()
