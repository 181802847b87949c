"""The flags that several commands share."""

from argparse import ArgumentParser
from typing import Any

from ..config.daemon import OPTIONS
from ..config.ranges import DEFAULT_SOCKET


def add_settings(
    parser: ArgumentParser, *names: str, default_text: str = "", **overrides: Any
) -> None:
    """Add the flags of declared settings. `overrides` replace arguments of `add_argument`."""
    for name in names:
        option = OPTIONS[name]
        default = default_text or option.default_text
        help_text = f"{option.help} (default: {default})" if default else option.help
        arguments = {"dest": name, "default": None, "help": help_text, **option.arguments}
        parser.add_argument(*option.flags, **arguments | overrides)


def add_filter(parser: ArgumentParser) -> None:
    help_text = "only runs for which this holds, such as 'cpu < 4, comm == nginx || uid != 0'"
    parser.add_argument("--filter", metavar="EXPR", help=help_text)


def add_overhead_settings(parser: ArgumentParser, default_budget: int) -> None:
    add_settings(parser, "budget", default_text=str(default_budget))
    add_settings(parser, "raw", "isolated_cpus")


def add_json(parser: ArgumentParser, help_text: str) -> None:
    parser.add_argument("-j", "--json", action="store_true", help=help_text)


def add_client_flags(parser: ArgumentParser) -> None:
    text = f"measure through the daemon at this socket (default without root: {DEFAULT_SOCKET})"
    add_settings(parser, "socket", help=text)
    add_settings(parser, "log_level")
