"""Opens an engine for a command: a local one if it has the privileges, otherwise the daemon's."""

import logging
from argparse import Namespace

from ..config.declarations import get_options
from ..config.ranges import DEFAULT_SOCKET
from ..config.settings import Settings
from ..errors import UserError
from ..ipc.client import RemoteEngine
lazy from ..engine.local import LocalEngine  # A client loads neither libbpf nor NumPy.

log = logging.getLogger(__name__)

_CAP_SYS_ADMIN = 21

type AnyEngine = LocalEngine | RemoteEngine


def open_engine(args: Namespace, settings: Settings) -> AnyEngine:
    if not (path := _get_socket_path(args)):
        return LocalEngine(settings)
    engine = RemoteEngine(path)
    flags = {name: option.flags[-1] for name, option in get_options(Settings).items()}
    flags |= {"freq": "-F"}
    del flags["interval"]  # For `top` it is the refresh interval, which the client applies.
    if ignored_flags := [flag for name, flag in flags.items() if getattr(args, name, None)]:
        log.warning("the daemon's own settings hold in place of %s", " and ".join(ignored_flags))
    return engine


def _get_socket_path(args: Namespace) -> str | None:
    """Return None if the command is to run a local engine."""
    if args.socket == "":
        raise UserError("--socket has an empty value; give it a path or leave it out")
    with open("/proc/self/status", "rb") as status:
        capabilities = int(status.read().partition(b"\nCapEff:")[2].split()[0], 16)
    return args.socket or (None if capabilities >> _CAP_SYS_ADMIN & 1 else DEFAULT_SOCKET)
