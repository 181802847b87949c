"""`doctor` checks for kernels that the test suite cannot boot."""

import pytest

from bpfstat.cli.doctor import guards, host
from bpfstat.discover.kernel import Kernel


@pytest.mark.parametrize(
    ("kernel", "expected_names"),
    [
        (Kernel((7, 3)), []),
        (Kernel((7, 0), keeps_trampoline_flags=False), ["programs that make tail calls"]),
        (Kernel((7, 0), "aarch64", keeps_trampoline_flags=False), []),
        (Kernel((5, 10, 20), frees_trampolines_safely=False), ["all programs"]),
    ],
)
def test_active_kernel_guards_are_reported(kernel, expected_names):
    assert [
        check.name for check in guards.check_kernel_guards(kernel) if check.remedy
    ] == expected_names


@pytest.mark.parametrize(("value", "verdicts"), [("1", []), ("2", ["limited"])])
def test_kptr_restrict_is_reported_when_it_overrides_cap_syslog(value, verdicts, monkeypatch):
    monkeypatch.setattr(host, "read_sysctl", {"kernel.kptr_restrict": value}.get)
    checks = [check for check in host.check_limits() if check.name == "kernel.kptr_restrict"]
    assert [check.verdict for check in checks] == verdicts
