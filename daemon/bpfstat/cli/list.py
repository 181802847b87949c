"""List the loaded programs, and whether each can be probed."""

import json
from argparse import ArgumentParser, Namespace

from ..config.settings import Settings
from ..render.tables import format_table
from .engines import open_engine
from .flags import add_client_flags, add_json
from .inventory import build_inventory

EXAMPLES = """
  bpfstat list
  bpfstat list --json | jq '.[] | select(.type == "xdp") | .name'
"""


def add_arguments(parser: ArgumentParser) -> None:
    add_json(parser, "print an array of objects")
    add_client_flags(parser)


def run(args: Namespace) -> int:
    with open_engine(args, Settings()) as engine:
        programs = build_inventory(engine)
    if args.json:
        print(json.dumps(programs, indent=2))
        return 0
    # The attach point comes last, since a pod's cgroup path would widen every row.
    rows = [
        [
            *(str(program[key] or "-") for key in ("id", "name", "type", "owner")),
            "yes" if program["probe"] else f"no: {program['reason']}",
            program["attached_to"] or "-",
        ]
        for program in programs
    ]
    print(format_table(["ID", "NAME", "TYPE", "OWNER", "PROBE", "ATTACHED TO"], rows, numeric={0}))
    if reasons := sorted({f"{p['reason']}: {p['explanation']}" for p in programs if p["reason"]}):
        print("", *reasons, sep="\n")
    return 0
