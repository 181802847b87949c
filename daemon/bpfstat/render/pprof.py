"""Encodes a profile in pprof's format, which is a gzipped protocol buffer.

The field numbers are those of profile.proto in github.com/google/pprof.
"""

import gzip
from collections.abc import Hashable, Iterable

from ..model.profile import FrameKind, Location, Profile, StackFrame
from ..text import escape_text

MEDIA_TYPE = "application/octet-stream"


def encode_profile(profile: Profile) -> bytes:
    strings = {"": 0}
    functions, locations = dict[tuple[int, int], int](), dict[tuple[int, int], int]()

    def intern_string(text: str) -> int:
        return _intern_key(strings, escape_text(text), first_id=0)

    def intern_location(frame: StackFrame) -> int:
        source = frame.location or Location("")
        # Pyroscope and Parca have no source files, so a line's text is a part of its name.
        name = f"{frame.name} {source.text}".strip() if frame.kind is FrameKind.LINE else frame.name
        function = _intern_key(functions, (intern_string(name), intern_string(source.file)))
        return _intern_key(locations, (function, source.line))

    def encode_value_type(kind: str, unit: str) -> bytes:
        return _encode_message({1: intern_string(kind), 2: intern_string(unit)})

    samples = [
        _encode_message(
            {
                1: _encode_varints(map(intern_location, reversed(frames))),
                2: _encode_varints((weight.samples, round(weight.nanoseconds))),
            }
        )
        for program in profile.programs
        for frames, weight in program.iter_frames()
    ]
    nanoseconds = sum(program.nanoseconds for program in profile.programs)
    cpu = encode_value_type("cpu", "nanoseconds")
    fields: dict[int, int | bytes | list[bytes]] = {
        1: [encode_value_type("samples", "count"), cpu],
        2: samples,
        # The mapping sets has_functions, has_filenames and has_line_numbers,
        # so pprof looks for no binary.
        3: _encode_message({1: 1, 5: intern_string("[bpf]"), 7: 1, 8: 1, 9: 1}),
        4: [
            _encode_message({1: number, 2: 1, 4: _encode_message({1: function, 2: line})})
            for (function, line), number in locations.items()
        ],
        5: [
            _encode_message({1: number, 2: name, 4: file})
            for (name, file), number in functions.items()
        ],
        9: round(profile.started_at * 1e9),
        10: round(profile.seconds * 1e9),
        11: cpu,
        12: round(nanoseconds / profile.samples) if profile.samples else 1,
    }
    fields[6] = [text.encode() for text in strings]
    return gzip.compress(_encode_message(fields), compresslevel=1)


def _intern_key[Key: Hashable](table: dict[Key, int], key: Key, first_id: int = 1) -> int:
    return table.setdefault(key, len(table) + first_id)


def _encode_message(fields: dict[int, int | bytes | list[bytes]]) -> bytes:
    parts = []
    for number, value in fields.items():
        if isinstance(value, int):
            parts.append(_encode_varints((number << 3, value)))
        else:
            for payload in value if isinstance(value, list) else [value]:
                parts += _encode_varints((number << 3 | 2, len(payload))), payload
    return b"".join(parts)


def _encode_varints(values: Iterable[int]) -> bytes:
    """Encode `values` as varints: seven bits per byte, least significant first."""
    encoded = bytearray()
    for value in values:
        while value > 0x7F:
            encoded.append(value & 0x7F | 0x80)
            value >>= 7
        encoded.append(value)
    return bytes(encoded)
