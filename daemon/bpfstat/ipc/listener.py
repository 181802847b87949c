"""Creates the daemon's Unix socket, and reads the credentials of its peers."""

import errno
import grp
import os
import pwd
import socket
import stat
import struct
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from bpfskel.closing import ClosingStack
from bpfskel.privileges import get_peer_groups

from ..errors import UserError

_CREDENTIALS = struct.Struct("iII")  # struct ucred


class Peer(NamedTuple):
    pid: int
    uid: int
    groups: frozenset[int]

    @classmethod
    def from_socket(cls, stream: socket.socket) -> Peer:
        """Return the credentials that the peer had when it connected."""
        credentials = stream.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        pid, uid, gid = _CREDENTIALS.unpack(credentials)
        return cls(pid, uid, frozenset({gid, *get_peer_groups(stream.fileno())}))

    def __str__(self) -> str:
        try:
            name = pwd.getpwuid(self.uid).pw_name
        except KeyError:
            name = "a user"
        return f"{name} (uid {self.uid}, pid {self.pid})"


class Listener(ClosingStack):
    """If the group does not exist, `group` is None and only root is authorized."""

    def __init__(self, path: Path, group: str) -> None:
        self.path, self._gid, self.group = path, -1, None
        with suppress(KeyError):
            self._gid, self.group = grp.getgrnam(group).gr_gid, group
        with ExitStack() as stack:
            self.socket = stack.enter_context(socket.socket(socket.AF_UNIX))
            self.socket.setblocking(False)
            # The unit's umask would deny the group access, and a permissive one would grant others.
            umask = os.umask(0)
            try:
                with suppress(FileExistsError):
                    path.parent.mkdir(0o755)
                    stack.callback(self._remove_directory)
                self._remove_stale_socket()
                os.fchmod(self.socket.fileno(), 0o660 if self.group else 0o600)
                self.socket.bind(os.fspath(path))
            finally:
                os.umask(umask)
            stack.callback(self._remove_socket, path.lstat())
            if self.group:
                os.lchown(path, -1, self._gid)
            self.socket.listen()
            self._stack = stack.pop_all()

    def is_authorized(self, peer: Peer) -> bool:
        """The file's mode is not enough: CAP_DAC_OVERRIDE and the file's owner bypass it."""
        return peer.uid == 0 or self._gid in peer.groups

    def _remove_stale_socket(self) -> None:
        """A daemon that was killed leaves its socket's file, which refuses connections."""
        with suppress(FileNotFoundError), socket.socket(socket.AF_UNIX) as test_socket:
            if not stat.S_ISSOCK(self.path.lstat().st_mode):
                raise UserError("another kind of file is there")
            test_socket.setblocking(False)
            if test_socket.connect_ex(os.fspath(self.path)) != errno.ECONNREFUSED:
                raise UserError("another process listens there")
            self.path.unlink()

    def _remove_socket(self, bound_status: os.stat_result) -> None:
        with suppress(OSError):
            if os.path.samestat(bound_status, self.path.lstat()):
                self.path.unlink()

    def _remove_directory(self) -> None:
        with suppress(OSError):
            self.path.parent.rmdir()
