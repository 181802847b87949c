"""Features are detected from the kernel itself, so a misleading version changes nothing."""

import pytest

from bpfskel.btf import Btf
from bpfstat.discover.kernel import detect_kernel, get_running_kernel

# The first kernel release with each feature, on x86-64.
MIN_VERSIONS = {
    "frees_trampolines_safely": (5, 10),
    "times_counters_reliably": (5, 10),
    "guards_against_recursion": (5, 12),
    "types_the_task": (5, 11),
    "verifies_probes_as_tracing": (5, 18),
    "checks_main_prototype": (6, 8),
    "traces_tracing_programs": (6, 8),
    "jumps_to_trampolines": (6, 19),
    "frees_probes_safely": (7, 2, 10),
}


@pytest.mark.guests("all")
def test_features_agree_with_the_version_even_when_it_is_hidden(guest):
    kernel = get_running_kernel()
    expected = {
        feature: kernel.version >= min_version for feature, min_version in MIN_VERSIONS.items()
    }
    expected |= {"has_trampolines": True, "unwinds_by_frame_pointer": False}
    with Btf.from_kernel() as btf:
        backported = detect_kernel(btf, (4, 18, 0), kernel.machine)
    for detected in (kernel, backported):
        assert {feature: getattr(detected, feature) for feature in expected} == expected
    if guest == "newest":
        assert backported.keeps_trampoline_flags
