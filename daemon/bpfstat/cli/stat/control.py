"""Reads the commands of `--control`, and acknowledges them."""

import os
import re
import stat
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from ...errors import UserError
from ..session import BAD_FLAGS

_ACK = b"ack\n\0"  # perf sends the NUL too, and its clients read five bytes


class Control:
    def __init__(self, channels: Sequence[int | str], stack: ExitStack) -> None:
        """Take the control channel and an optional ack channel, as descriptors or FIFO paths."""
        fds = [_open_fifo(name, stack) if isinstance(name, str) else name for name in channels]
        self.inputs, self._outputs = fds[:1], fds[1:]

    def read_commands(self) -> list[str]:
        """Return the commands that have arrived. As in perf, the last one needs no newline."""
        try:
            data = os.read(self.inputs[0], 65536)
        except BlockingIOError:
            return []
        except OSError as error:
            raise UserError(f"cannot read --control: {error.strerror}; give it a pipe") from None
        if not data:
            self.inputs = []
        lines = re.split(r"[\n\0]", data.decode(errors="replace"))
        return [line.strip() for line in lines if line.strip()]

    def acknowledge(self) -> None:
        for fd in self._outputs:
            with suppress(BlockingIOError, BrokenPipeError):  # no reader
                os.write(fd, _ACK)


def _open_fifo(path: str, stack: ExitStack) -> int:
    try:
        if not stat.S_ISFIFO(os.stat(path).st_mode):
            raise UserError(f"--control: {path!r} is not a FIFO; make one with mkfifo", BAD_FLAGS)
        # O_RDWR keeps the FIFO open while clients open and close the other end.
        fd = os.open(path, os.O_RDWR | os.O_NONBLOCK)
    except OSError as error:
        message = f"--control: cannot open {path!r}: {error.strerror}; make it with mkfifo"
        raise UserError(message, BAD_FLAGS) from None
    stack.callback(os.close, fd)
    return fd
