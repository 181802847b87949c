"""Runs and attaches bpfstat's own programs."""

import ctypes
import errno
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint32, c_void_p

from .loaded import RunCounts, get_run_counts
from .native import Descriptor, check_result, get_libbpf

_TRACE_ITER = 28
_PACKET = bytes(64)


class _TestRunOptions(ctypes.Structure):
    _fields_ = (
        ("sz", c_size_t),
        ("data_in", c_char_p),
        ("data_out", c_void_p),
        ("data_size_in", c_uint32),
        ("data_size_out", c_uint32),
        ("ctx", c_void_p * 2),
        ("ctx_sizes", c_uint32 * 2),
        ("retval", c_uint32),
        ("repeat", c_int),
        ("duration", c_uint32),
        ("flags", c_uint32),
    )


class Link(Descriptor):
    """An attachment, which lasts as long as its descriptor."""

    def iterate(self) -> bytes:
        """Run an iterator's link once, and return what its program wrote."""
        with open(check_result(get_libbpf().bpf_iter_create(self.fd)), "rb", buffering=0) as output:
            return output.readall()


class ProgramFd(Descriptor):
    def attach(self, tracepoint: str | None = None) -> Link:
        """Attach to the target that the program was loaded for, or to a raw tracepoint."""
        return Link(
            get_libbpf().bpf_raw_tracepoint_open(tracepoint and tracepoint.encode(), self.fd)
        )

    def attach_iterator(self) -> Link:
        return Link(get_libbpf().bpf_link_create(self.fd, 0, _TRACE_ITER, None))

    def get_run_counts(self) -> RunCounts:
        return get_run_counts(self.fd)

    def run(self, repeat_count: int = 1, packet: bytes = _PACKET) -> int:
        """Run a networking program on a synthetic packet, and return the nanoseconds per run."""
        options = _TestRunOptions(
            sz=ctypes.sizeof(_TestRunOptions),
            data_in=packet,
            data_size_in=len(packet),
            repeat=repeat_count,
        )
        # A signal aborts the runs without reporting their duration, so restart them.
        while (
            result := get_libbpf().bpf_prog_test_run_opts(self.fd, byref(options))
        ) == -errno.EINTR:
            pass
        check_result(result)
        return int(options.duration)
