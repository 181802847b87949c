"""Formats a profile's full stacks as folded text and as a flame graph."""

import json
from collections import Counter
from importlib.resources import files
from typing import Any

from ..model.profile import FrameKind, Profile
from ..text import escape_text
from .profile_notes import build_all_notes


def format_folded(profile: Profile) -> str:
    """Return a line for each stack: its frames, outermost first, and its number of samples."""
    samples = Counter[str]()
    for program in profile.programs:
        for frames, weight in program.iter_frames():
            names = (escape_text(frame.name).replace(";", r"\x3b") for frame in frames)
            samples[";".join(names)] += weight.samples
    return "".join(f"{stack} {count}\n" for stack, count in sorted(samples.items()))


def render_html(profile: Profile) -> str:
    root = _create_node("all programs", "root")
    for program in profile.programs:
        runs = program.runs if program.ns_per_run else None
        for frames, weight in program.iter_frames():
            path = [root]
            for frame in frames:
                text = frame.location.text if frame.location and frame.kind == "line" else ""
                if frame.kind is FrameKind.PROGRAM:
                    text = f"(id {program.id}, {program.type})"
                node = _create_node(escape_text(f"{frame.name} {text}".strip()), frame.kind, runs)
                path.append(path[-1]["children"].setdefault(f"{frame.kind} {node['name']}", node))
            for node in path:
                node["samples"] += weight.samples
                node["ns"] += weight.nanoseconds
    data = json.dumps({"seconds": profile.seconds, "notes": build_all_notes(profile), "root": root})
    page = files(__package__).joinpath("flamegraph.html").read_text("utf-8")
    # Without a "<", no source text can end the script element or start a comment in it.
    return page.replace("@PROFILE@", data.replace("<", r"\u003c"))


def _create_node(name: str, kind: str, runs: float | None = None) -> dict[str, Any]:
    return {"name": name, "kind": kind, "runs": runs, "samples": 0, "ns": 0, "children": {}}
