"""Reads the PMUs that sysfs describes, and encodes their `term=value` events."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from .. import cpus
from ..errors import UserError
from . import known_events
from .event import Encoding
from .suggestions import format_suggestion, parse_number

SYSFS = Path("/sys/bus/event_source/devices")
_FIELDS = ("config", "config1", "config2")


@dataclass(frozen=True)
class Pmu:
    path: Path
    own_cpus: frozenset[int] | None = None  # set for the core PMUs of a hybrid host

    @cached_property
    def type(self) -> int:
        return int((self.path / "type").read_text())

    @property
    def is_core(self) -> bool:
        return _is_core(self.path)

    @cached_property
    def aliases(self) -> dict[str, Path]:
        # A name with a dot, such as `tsc.unit`, describes an event and is not one.
        return {f.name.lower(): f for f in self.path.glob("events/*") if "." not in f.name}

    @cached_property
    def formats(self) -> dict[str, str]:
        full_fields = {field: f"{field}:0-63" for field in _FIELDS}
        return full_fields | {f.name: f.read_text().strip() for f in self.path.glob("format/*")}

    def bind(self, encoding: Encoding) -> Encoding:
        """Bind a generic or raw encoding to this core PMU, which only a hybrid host needs."""
        if self.own_cpus is None:
            return encoding
        if encoding.type in (known_events.HARDWARE, known_events.HW_CACHE):
            # Intel takes the PMU's type in the upper 32 bits of config. Elsewhere the kernel finds
            # the PMU from the CPU, and older arm64 kernels refuse those bits.
            pmu_type = self.type if self.path.name.startswith("cpu_") else 0
            return encoding._replace(config=encoding.config | pmu_type << 32, cpus=self.own_cpus)
        return encoding._replace(type=self.type, cpus=self.own_cpus)

    def encode(self, terms: list[str]) -> Encoding:
        self._check_countable()
        if self.is_core and len(terms) == 1:
            generic_event = known_events.find_event(terms[0])
            if generic_event and generic_event.multiplexes:
                return self.bind(generic_event.encodings[0])
        values = dict.fromkeys(_FIELDS, 0)
        for term, text in dict(self._expand_terms(terms)).items():
            field, bits = self._get_term_bits(term)
            value = parse_number(text, len(bits))
            if value is None:
                raise UserError(f"{term} needs a number from 0 to {2 ** len(bits) - 1:#x}")
            for index, bit in enumerate(bits):
                values[field] = values[field] & ~(1 << bit) | (value >> index & 1) << bit
        return Encoding(self.type, **values, cpus=self.own_cpus)

    def is_top_down(self, encoding: Encoding) -> bool:
        """Recognise Intel's event 0, which is slots with umask 4 and a metric from umask 0x80."""
        umask, event = divmod(encoding.config & 0xFFFF, 256)
        is_pseudo_event = (
            encoding.type == self.type and event == 0 and (umask == 4 or umask >= 0x80)
        )
        return is_pseudo_event and "slots" in self.aliases

    def _check_countable(self) -> None:
        name = self.path.name
        if self.is_core or name in ("software", "tracepoint", "msr"):
            return
        if (self.path / "cpumask").exists():
            reason = "is shared between CPUs, so its counts belong to no one program"
        else:
            reason = "traces or samples, and has no counter that a probe can read"
        raise UserError(f"the {name} PMU {reason}; use an event of the CPU")

    def _expand_terms(self, terms: Iterable[str]) -> Iterator[tuple[str, str]]:
        """Yield each term with its value, expanding aliases, flags and `rNNN`."""
        for term in terms:
            key, equals, value = term.partition("=")
            if equals or key in self.formats:
                yield key.strip(), value.strip() if equals else "1"
            elif alias := self.aliases.get(key.lower()):
                yield from self._expand_terms(alias.read_text().strip().split(","))
            else:
                config = parse_raw_config(key)
                yield (key, "1") if config is None else ("config", str(config))

    def _get_term_bits(self, term: str) -> tuple[str, list[int]]:
        """Return the field that holds a term, and the term's bits from the lowest up."""
        if term in ("period", "freq", "call-graph", "stack-size", "max-stack"):
            raise UserError(f"{term} is for sampling, and probes only count; leave it out")
        if term not in self.formats:
            remedy = format_suggestion(term, [*self.formats, *self.aliases, "name"])
            raise UserError(f"the {self.path.name} PMU has no term {term!r}; {remedy}")
        field, _, spans = self.formats[term].partition(":")
        if field not in _FIELDS:
            raise UserError(f"{term} is kept in {field}, which bpfstat cannot set; leave it out")
        return field, sorted(cpus.parse_list(spans))  # bit lists have the syntax of CPU lists


def parse_raw_config(name: str) -> int | None:
    match = re.fullmatch(r"r(?:0x)?([0-9a-fA-F]{1,16})", name)
    return int(match[1], 16) if match else None


def discover_pmus() -> dict[str, Pmu]:
    paths = sorted(SYSFS.glob("*"))
    is_hybrid = sum(map(_is_core, paths)) > 1
    return {path.name: Pmu(path, _read_cpus(path) if is_hybrid else None) for path in paths}


def _is_core(path: Path) -> bool:
    return path.name == "cpu" or (path / "cpus").exists()


def _read_cpus(path: Path) -> frozenset[int] | None:
    cpus_file = path / "cpus"
    return cpus.parse_list(cpus_file.read_text()) if cpus_file.exists() else None
