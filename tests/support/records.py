"""Builds perf ring buffer records, for tests without a kernel."""

import struct

from bpfskel import perf

CONTEXT_KERNEL = 2**64 - 128


def pack_record(kind, *words):
    return struct.pack(f"IHH{len(words)}Q", kind, 0, 8 * (len(words) + 1), *words)


def pack_sample(frames, time_ns=1, cpu=0, task=7, link_register=None):
    """`frames` is the kernel's stack, innermost first. A sample of user code has none."""
    chain = [CONTEXT_KERNEL, *frames] if frames else []
    registers = [] if link_register is None else [2, link_register]
    return pack_record(perf.RECORD_SAMPLE, task, time_ns, cpu, len(chain), *chain, *registers)
