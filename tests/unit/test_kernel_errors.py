"""The console lines that fail a guest test."""

import pytest

from tests.harness import machine


@pytest.mark.parametrize(
    ("line", "is_error"),
    [
        ("BUG: kernel NULL pointer dereference, address: 0000000000000000", True),
        ("Oops: int3: 0000 [#1] PREEMPT SMP NOPTI", True),
        ("Internal error: Oops: 0000000096000004 [#1] SMP", True),
        ("WARNING: kernel/bpf/syscall.c:1 at bpf_tracing_link_release+0x1/0x2, CPU#0: a/1", True),
        ("watchdog: BUG: soft lockup - CPU#1 stuck for 22s!", True),
        ("hrtimer: interrupt took 5123456 ns", False),
        ("Speculative Return Stack Overflow: WARNING: See the documentation", False),
    ],
)
def test_kernel_errors_are_distinguished_from_other_messages(line, is_error):
    assert (
        machine.has_kernel_error(f"[    0.100000] booting\r\n[   12.345678] {line}\r\n") == is_error
    )
