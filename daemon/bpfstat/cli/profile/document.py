"""Defines the JSON form of a profile, which `profile` writes and `compare` reads."""

from typing import Annotated, Any

import msgspec

from ...model.profile import Profile, ProgramProfile, Share
from ...render.profile_notes import build_profile_notes, build_program_caveats

VERSION_KEY, VERSION = "bpfstat-profile", 1

_NonNegative = Annotated[float, msgspec.Meta(ge=0, le=1e30)]
_Count = Annotated[int, msgspec.Meta(ge=0, le=10**18)]


class SavedShare(msgspec.Struct, rename="kebab", omit_defaults=True):
    name: str
    samples: _Count
    percent: _NonNegative
    ns_per_run: _NonNegative | None
    file: str | None = None
    line: int | None = None
    text: str | None = None
    map_id: int | None = None


class SavedHook(msgspec.Struct, rename="kebab"):
    name: str
    sampled_seconds: _NonNegative | None
    shared_by: _Count
    unseen: str | None


class SavedProgram(msgspec.Struct, rename="kebab"):
    id: int
    name: str
    type: str
    samples: _Count
    sampled_seconds: _NonNegative
    runs: _NonNegative | None
    runs_of: str | None
    ns_per_run: _NonNegative | None
    notes: list[str]
    lines: list[SavedShare]
    functions: list[SavedShare]
    helpers: list[SavedShare]
    maps: list[SavedShare]
    hooks: list[SavedHook] = []


class SavedProfile(msgspec.Struct, rename="kebab"):
    bpfstat_profile: int
    started_at: float
    seconds: _NonNegative
    samples: _Count
    notes: list[str]
    programs: list[SavedProgram]


def encode_json(profile: Profile) -> bytes:
    document = SavedProfile(
        VERSION,
        profile.started_at,
        profile.seconds,
        profile.samples,
        build_profile_notes(profile),
        [_convert_program(program) for program in profile.programs],
    )
    return msgspec.json.format(msgspec.json.encode(document)) + b"\n"


def _convert_program(program: ProgramProfile) -> SavedProgram:
    return SavedProgram(
        program.id,
        program.name,
        program.type,
        program.samples,
        program.nanoseconds / 1e9,
        program.runs,
        program.runs_of or None,
        program.ns_per_run,
        build_program_caveats(program),
        lines=[
            _convert_share(
                share, location.label, file=location.file, line=location.line, text=location.text
            )
            if (location := share.item).line
            else _convert_share(share, location.label)
            for share in program.get_line_shares()
        ],
        functions=[_convert_share(share, share.item) for share in program.get_function_shares()],
        helpers=[_convert_share(share, share.item) for share in program.get_helper_shares()],
        maps=[
            _convert_share(share, share.item.name, map_id=share.item.id)
            for share in program.get_map_shares()
        ],
        hooks=[
            SavedHook(name, nanoseconds and nanoseconds / 1e9, programs, unseen or None)
            for name, nanoseconds, programs, unseen in program.hooks
        ],
    )


def _convert_share(share: Share[Any], name: str, **details: Any) -> SavedShare:
    return SavedShare(name, share.samples, 100 * share.fraction, share.ns_per_run, **details)
