"""Parses the modifiers of an event or a group, as in `cycles:kD`."""

from ..errors import UserError
from .event import Event, EventSource

_FLAGS = {"D": "pinned", "e": "exclusive", "I": "exclude_idle"}
# As in perf, naming one mode of a set excludes the other modes of that set.
_MODES = (
    {"u": "exclude_user", "k": "exclude_kernel", "h": "exclude_hv"},
    {"H": "exclude_host", "G": "exclude_guest"},
)
_IMPLIED = "bX"  # bpfstat always counts with BPF (b) and never regroups events (X)
_REFUSED = {
    **dict.fromkeys("pP", "asks for precise samples, and probes only count"),
    **dict.fromkeys("SR", "is for sampling, and probes only count"),
    "W": "asks for a group that may be split, and bpfstat never splits one",
}
_ACCEPTED = "".join((*_MODES[0], *_MODES[1], *_FLAGS, _IMPLIED))
LETTERS = frozenset((*_ACCEPTED, *_REFUSED))


def _parse_flags(letters: str) -> frozenset[str]:
    for letter in letters:
        if letter in _REFUSED:
            raise UserError(f"the modifier {letter} {_REFUSED[letter]}; leave it out")
        if letter not in _ACCEPTED:
            raise UserError(f"{letter!r} is not a modifier; choose from {', '.join(_ACCEPTED)}")
    bits = {bit for letter, bit in _FLAGS.items() if letter in letters}
    for modes in _MODES:
        if modes.keys() & set(letters):
            bits |= {bit for letter, bit in modes.items() if letter not in letters}
    if "exclude_kernel" in bits:
        raise UserError("BPF programs run in the kernel, so it would count nothing; use :k")
    return frozenset(bits)


def get_label_suffix(flags: frozenset[str]) -> str:
    """Return the modifiers among these flags that change what is counted in a BPF program."""
    return "I" * ("exclude_idle" in flags) + "G" * ("exclude_host" in flags)


def apply_modifiers(event: Event, letters: str) -> Event:
    flags = _parse_flags(letters)
    suffix = get_label_suffix(flags)
    if suffix and event.source is not EventSource.COUNTER:
        raise UserError(f"no perf counter is behind it for :{suffix} to act on; leave that out")
    return event._replace(flags=flags, label=f"{event.label}:{suffix}" if suffix else event.label)
