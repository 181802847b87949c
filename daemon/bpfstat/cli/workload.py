"""Runs the user's command with the environment, limits and signals that bpfstat was given."""

import errno
import os
import resource
import shutil
import signal
import subprocess
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

from bpfskel.closing import Closing
from bpfskel.syscalls import pidfd_open

from ..errors import UserError

CANNOT_START = 255  # as in perf


class Workload(Closing):
    """A running command. `fd` is its pidfd, which becomes readable when it exits."""

    def __init__(
        self,
        argv: Sequence[str],
        limits: Mapping[int, tuple[int, int]],
        ignored_signals: Collection[signal.Signals],
        before_exec: Callable[[], None],
    ) -> None:
        def restore_inherited_state() -> None:
            for number in ignored_signals:
                signal.signal(number, signal.SIG_IGN)
            for limit, values in limits.items():
                resource.setrlimit(limit, values)
            before_exec()

        def spawn_process(*command: str) -> subprocess.Popen[bytes]:
            # bpfstat's own descriptors close on exec. The command inherits all others.
            return subprocess.Popen(
                command,
                env=_read_initial_environment(),
                close_fds=False,
                preexec_fn=restore_inherited_state,
            )

        try:
            self._process = spawn_process(*argv)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise UserError(
                    f"cannot run {argv[0]!r}: {error.strerror}; check its name and permissions",
                    CANNOT_START,
                ) from None
            # The file is a script without a #! line, so the shell runs it, as in execvp(3).
            self._process = spawn_process("/bin/sh", shutil.which(argv[0]) or argv[0], *argv[1:])
        self.fd = pidfd_open(self._process.pid)
        self.terminated = False  # whether bpfstat has sent it SIGTERM
        self.cpu_seconds: tuple[float, float] | None = None  # user and system, once it has exited

    def close(self) -> None:
        self.terminate()
        os.close(self.fd)

    def terminate(self) -> None:
        if self.poll() is None and not self.terminated:
            self.terminated = True
            os.kill(self._process.pid, signal.SIGTERM)

    def poll(self) -> int | None:
        """Return the exit status, the negated signal that killed it, or None while it runs."""
        if self._process.returncode is None:
            pid, status, usage = os.wait4(self._process.pid, os.WNOHANG)
            if pid:
                self._process.returncode = os.waitstatus_to_exitcode(status)
                self.cpu_seconds = usage.ru_utime, usage.ru_stime
        return self._process.returncode


def _read_initial_environment() -> dict[bytes, bytes]:
    """Return the environment at exec, since Python adds LC_CTYPE where the locale is C."""
    entries = (
        entry.partition(b"=") for entry in Path("/proc/self/environ").read_bytes().split(b"\0")
    )
    return {name: value for name, equals, value in entries if name and equals}
