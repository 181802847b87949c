"""Declares the daemon's configuration: its measurement, and the settings of servers and log."""

import re
from argparse import Namespace
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from .addresses import Address, parse_address
from .declarations import Option, get_options, read_options
from .node import BOOLEANS, ConfigNode
from .ranges import DEFAULT_PORT, DEFAULT_SOCKET
from .security import Security
from .settings import SWITCH, MeasurementConfig, Settings, read_request
from .web_file import read_security
lazy from .document import read_document


@dataclass(frozen=True)
class Config:
    settings: Settings
    measurement: MeasurementConfig
    web_listen_address: Annotated[
        tuple[Address, ...],
        Option(
            "HOST:PORT, [IPV6]:PORT or :PORT; may be repeated",
            f"127.0.0.1:{DEFAULT_PORT}",
            {"action": "append", "metavar": "ADDR"},
            _read_addresses,
            key="web.listen_address",
        ),
    ] = (Address("127.0.0.1", DEFAULT_PORT),)
    web_health_address: Annotated[
        Address | None,
        Option(
            "also serve /-/healthy and /-/ready here, without TLS or passwords",
            arguments={"metavar": "ADDR"},
            read=lambda node: node.parse(parse_address),
            key="web.health_address",
        ),
    ] = None
    web_telemetry_path: Annotated[
        str,
        Option(
            "the URL path of the metrics",
            "/metrics",
            {"metavar": "PATH"},
            _read_telemetry_path,
            key="web.telemetry_path",
        ),
    ] = "/metrics"
    web_config_file: Annotated[
        Security,
        Option(
            "TLS and passwords, in the format of Prometheus's exporter-toolkit",
            arguments={"metavar": "FILE"},
            read=lambda node: read_security(read_document(node.as_path())),
            key="web.config_file",
            flags=("--web.config.file",),
        ),
    ] = field(default_factory=Security)
    web_enable_pprof: Annotated[
        bool,
        Option(
            "serve profiles, with all programs' source lines, at /debug/pprof/profile",
            arguments=SWITCH,
            key="web.enable_pprof",
        ),
    ] = False
    socket: Annotated[
        Path | None,
        Option(
            "the Unix socket for measuring without root, or none",
            DEFAULT_SOCKET,
            {"metavar": "PATH"},
            _read_socket_path,
        ),
    ] = Path(DEFAULT_SOCKET)
    socket_group: Annotated[
        str, Option("the group that may use it", "bpfstat", {"metavar": "NAME"}, _read_group)
    ] = "bpfstat"
    log_level: Annotated[
        str,
        Option(
            "debug includes libbpf's messages",
            "info",
            {"choices": ("debug", "info", "warn", "error")},
            key="log.level",
        ),
    ] = "info"
    log_format: Annotated[
        str,
        Option("the log format", "text", {"choices": ("text", "logfmt", "json")}, key="log.format"),
    ] = "text"


def load_config(args: Namespace) -> Config:
    """Read the files again, and combine them with the flags."""
    file_nodes = {} if args.config is None else read_document(Path(args.config)).as_fields(KEYS)
    request = read_request(args, file_nodes, maps=True)
    return Config(*request, **read_options(get_options(Config), args, file_nodes))


def _read_addresses(node: ConfigNode) -> tuple[Address, ...]:
    if not node.as_list():
        raise node.make_error("the list is empty; add an address or remove the key")
    return tuple(dict.fromkeys(item.parse(parse_address) for item in node.as_list()))


def _read_socket_path(node: ConfigNode) -> Path | None:
    """A boolean disables the socket or selects the default path; it is never a file name."""
    text = node.as_text().lower()
    if text == "none" or text in BOOLEANS:
        return Path(DEFAULT_SOCKET) if BOOLEANS.get(text) else None
    return node.as_path().absolute()


def _read_group(node: ConfigNode) -> str:
    if not node.as_text().isprintable():
        raise node.make_error("the group's name has control characters; remove them")
    return node.as_text()


def _read_telemetry_path(node: ConfigNode) -> str:
    path = node.as_text()
    if not re.fullmatch(r"/[\w.~/-]*", path, re.ASCII) or path.startswith("/-/"):
        raise node.make_error(
            f"{path!r} cannot be the telemetry path; start with / but not /-/, "
            "and use letters, digits and _ . ~ - /"
        )
    return path


OPTIONS = get_options(MeasurementConfig, Settings, Config)
KEYS = tuple(option.key for option in OPTIONS.values())
