"""Formats a profile as text: each program's hottest lines, helpers and maps."""

import textwrap
from collections import Counter
from collections.abc import Callable, Hashable, Sequence

from ...model.display_value import DisplayValue, format_compact
from ...model.profile import Location, Profile, ProgramProfile, Share
from ...render.profile_notes import build_profile_notes, build_program_caveats
from ...render.tables import format_table, get_text_width, pad_text
from ...text import escape_text

ROWS = 8
_NOTE_WIDTH = 100


def format_text(profile: Profile, rows: int = ROWS, width: int | None = None) -> str:
    """Show at most `rows` programs, and as many rows of each table.

    Notes and headlines wrap at a terminal's `width`. Without one, a headline stays on one line.
    """
    shown, others = profile.programs[:rows], profile.programs[rows:]
    summary = (
        f"{profile.samples:,} samples in BPF programs in {profile.seconds:.1f} s. "
        "All values are estimates from samples."
    )
    notes = (summary, *build_profile_notes(profile))
    parts = [
        *(textwrap.fill(note, width or _NOTE_WIDTH) for note in notes),
        *("\n".join(_format_program(p, profile.seconds, rows, width)) for p in shown),
    ]
    if others:
        samples = sum(p.samples for p in others)
        parts.append(
            f"{len(others)} more programs have {samples:,} samples; profile -n shows more."
        )
    return "\n\n".join(parts) + "\n"


def _format_program(
    program: ProgramProfile, seconds: float, rows: int, width: int | None
) -> list[str]:
    lines, maps = program.get_line_shares(), program.get_map_shares()
    functions = program.get_function_shares()
    label_width = max((get_text_width(escape_text(s.item.label)) for s in lines[:rows]), default=0)
    names = Counter(s.item.name for s in maps)

    def format_line(location: Location) -> str:
        return f"{pad_text(escape_text(location.label), label_width)}  {location.text}"

    # A single table keeps the columns of all sections aligned.
    cells = [
        *_build_section("LINE", lines, format_line, rows),
        *_build_section("FUNCTION", functions if len(functions) > 1 else [], str, rows),
        *_build_section("HELPER", program.get_helper_shares(), str, rows),
        *_build_section(
            "MAP", maps, lambda m: m.name + f" (id {m.id})" * (names[m.name] > 1), rows
        ),
    ]
    table = format_table(cells[1], cells[2:], numeric=(0, 1, 2)).split("\n") if cells else []
    return [
        _format_headline(program, seconds, width),
        *(
            textwrap.indent(textwrap.fill(note, max((width or _NOTE_WIDTH) - 2, 1)), "  ")
            for note in (*_format_hooks(program, seconds), *build_program_caveats(program))
        ),
        *([""] if table else []),
        *(f"  {row}".rstrip() for row in table),
    ]


def _format_headline(program: ProgramProfile, seconds: float, width: int | None) -> str:
    parts = [f"{program.samples:,} sample{'s' * (program.samples != 1)}"]
    if program.stacks and not program.unsampled:
        parts.append(f"~{format_compact(program.nanoseconds / seconds / 1e7)}% of a CPU")
    if program.ns_per_run is not None:
        caller_suffix = f" of {escape_text(program.runs_of)}" if program.runs_of else ""
        parts.append(f"~{format_compact(program.ns_per_run)} ns per run{caller_suffix}")
    lines = [escape_text(f"{program.name} (id {program.id}, {program.type}):")]
    for part in [*(f"{part}," for part in parts[:-1]), parts[-1]]:
        if width and get_text_width(f"{lines[-1]} {part}") > width:
            lines.append(" ")
        lines[-1] += f" {part}"
    return "\n".join(lines)


def _format_hooks(program: ProgramProfile, seconds: float) -> list[str]:
    lines = []
    for name, nanoseconds, programs, unseen in program.hooks:
        cost = nanoseconds and f"~{format_compact(nanoseconds / seconds / 1e7)}% of a CPU more"
        lines.append(
            f"Hook {name}: {cost or 'not measured'}, shared by the programs on it ({programs})."
            + f" Not seen by samples: {unseen}." * bool(unseen)
        )
    return lines or ["Hook: none known, so not measured."]


def _build_section[Item: Hashable](
    title: str, shares: Sequence[Share[Item]], get_label: Callable[[Item], str], rows: int
) -> list[list[str]]:
    if not shares:
        return []
    shown = [(share, get_label(share.item)) for share in shares[:rows]]
    if rest := shares[rows:]:
        per_run = rest[0].ns_per_run and sum(share.ns_per_run or 0 for share in rest)
        total = rest[0]._replace(
            samples=sum(share.samples for share in rest),
            fraction=sum(share.fraction for share in rest),
            ns_per_run=per_run,
        )
        shown.append((total, f"({len(rest)} more)"))
    return [
        [""] * 4,
        ["SHARE", "NS/RUN", "SAMPLES", title],
        *(
            [
                f"{share.fraction:.1%}",
                str(DisplayValue(share.ns_per_run)),
                f"{share.samples:,}",
                escape_text(name),
            ]
            for share, name in shown
        ),
    ]
