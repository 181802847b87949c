"""Usage: manuals.py DIRECTORY. Write the man page and the shell completions under DIRECTORY."""

import argparse
import os
import sys
from pathlib import Path
from typing import Any

import shtab
from argparse_manpage.manpage import Manpage

from bpfstat import __version__
from bpfstat.cli.main import build_parser

COMPLETIONS = {
    "bash": "bash-completion/completions/bpfstat",
    "zsh": "zsh/site-functions/_bpfstat",
    "fish": "fish/vendor_completions.d/bpfstat.fish",
}
MAN_PAGE = "man/man1/bpfstat.1"
PATH_METAVARS = ("FILE", "OLD", "NEW")


def get_commands(parser: argparse.ArgumentParser) -> dict[str, Any]:
    (action,) = (a for a in parser._actions if isinstance(a, argparse._SubParsersAction))
    return action.choices


def render_completion(shell: str) -> str:
    parser = build_parser()
    for command in get_commands(parser).values():
        for action in command._actions:
            if action.metavar in PATH_METAVARS:
                action.complete = shtab.FILE
    return str(shtab.complete(parser, shell))


def render_man_page() -> str:
    parser = build_parser()
    vars(parser)["man_short_description"] = "what each BPF program on this host costs"
    page = Manpage(parser, format="single-commands-section")
    page.source, page.manual = f"bpfstat {__version__}", "User Commands"
    # The library leaves out the commands' epilogs.
    examples = "".join(c.epilog.removeprefix("examples:") for c in get_commands(parser).values())
    escaped = examples.strip("\n").replace("\\", r"\e").replace("-", r"\-").replace("'", r"\(aq")
    page.add_section("examples", "=", f".nf\n{escaped}\n.fi")
    return str(page)


if __name__ == "__main__":
    os.environ["PYTHON_COLORS"] = "0"  # On a terminal, argparse would colour the usage lines.
    texts = {path: render_completion(shell) for shell, path in COMPLETIONS.items()}
    texts[MAN_PAGE] = render_man_page()
    for name, text in texts.items():
        path = Path(sys.argv[1], name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
