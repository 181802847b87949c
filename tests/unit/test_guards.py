"""Guards against kernel crashes. No test triggers a crash."""

import threading

import pytest

from bpfskel.btf import MARKER
from bpfskel.skeleton import Skeleton
from bpfstat.collectors.guards import get_probe_blocker
from bpfstat.collectors.probes.pair import require_main_thread
from bpfstat.discover.kernel import Kernel, parse_version
from bpfstat.model.program import Program
from bpfstat.model.reasons import Reason
from tests.harness import CHECKOUT

PLAIN = Program(1, "p", "xdp", function="p")
CALLER = PLAIN._replace(program_arrays=(7,))
RHEL = (5, 14, 0)  # Its features are backported, so its version must not matter.


def make_kernel_without(*features, machine="x86_64"):
    return Kernel(RHEL, machine, **dict.fromkeys(features, False))


@pytest.mark.parametrize(
    ("program", "kernel", "sleepable", "reason"),
    [
        (PLAIN, Kernel((5, 10, 0)), False, None),
        (PLAIN, None, False, Reason.KERNEL_REFUSES),
        (
            PLAIN,
            make_kernel_without("has_trampolines", machine="aarch64"),
            False,
            Reason.KERNEL_REFUSES,
        ),
        (PLAIN, Kernel(RHEL, "aarch64"), False, None),
        (PLAIN, Kernel((5, 10, 27), frees_trampolines_safely=False), False, Reason.KERNEL_TOO_OLD),
        (PLAIN._replace(own=True), Kernel((7, 3)), False, Reason.OWN_PROGRAM),
        (PLAIN._replace(function=""), Kernel((7, 3)), False, Reason.NO_BTF),
        (PLAIN._replace(jited=False), Kernel((7, 3)), False, Reason.NOT_JITED),
        (
            PLAIN._replace(type="lsm"),
            make_kernel_without("verifies_probes_as_tracing"),
            False,
            Reason.UNSAFE_TYPE,
        ),
        (
            PLAIN._replace(type="struct_ops"),
            make_kernel_without("verifies_probes_as_tracing"),
            False,
            Reason.UNSAFE_TYPE,
        ),
        (PLAIN._replace(type="struct_ops"), Kernel(RHEL), False, None),
        (CALLER, make_kernel_without("keeps_trampoline_flags"), False, Reason.UNSAFE_TAIL_CALLER),
        (CALLER, Kernel((7, 0, 3)), False, None),
        (
            CALLER,
            make_kernel_without("keeps_trampoline_flags", "jumps_to_trampolines"),
            False,
            None,
        ),
        (CALLER, make_kernel_without("keeps_trampoline_flags", machine="aarch64"), False, None),
        (PLAIN, make_kernel_without("keeps_trampoline_flags"), False, None),
        (PLAIN, Kernel((6, 12), frees_probes_safely=False), True, Reason.UNSAFE_SLEEPABLE),
        (PLAIN, Kernel((6, 12), frees_probes_safely=False), False, None),
        (PLAIN, Kernel((6, 12), frees_probes_safely=False), None, Reason.UNSAFE_SLEEPABLE),
        (PLAIN, Kernel((7, 2, 10)), True, None),
        (
            PLAIN._replace(parameters=0),
            make_kernel_without("checks_main_prototype"),
            False,
            Reason.UNSAFE_PROTOTYPE,
        ),
        (
            PLAIN._replace(parameters=2),
            make_kernel_without("checks_main_prototype"),
            False,
            Reason.UNSAFE_PROTOTYPE,
        ),
        (PLAIN._replace(parameters=0), Kernel(RHEL), False, None),
        (
            PLAIN._replace(type="tracing"),
            make_kernel_without("traces_tracing_programs"),
            False,
            Reason.TRACING_PROGRAM,
        ),
        (PLAIN._replace(type="tracing"), Kernel(RHEL), False, None),
    ],
)
def test_the_probe_blocker_depends_on_the_program_and_the_kernel(
    program, kernel, sleepable, reason
):
    assert get_probe_blocker(program._replace(sleepable=sleepable), kernel) is reason


@pytest.mark.parametrize(
    ("release", "version"),
    [
        ("5.10.0-46-amd64", (5, 10, 0)),
        ("6.12.122+deb12-amd64", (6, 12, 122)),
        ("7.3-rc1", (7, 3)),
        ("5.14.0-427.13.1.el9_4.x86_64", (5, 14, 0)),
        ("6.6.87.2-microsoft-standard-WSL2", (6, 6, 87, 2)),
        ("6.1.112.x86_64", (6, 1, 112)),
    ],
)
def test_a_kernel_release_is_parsed_to_a_version(release, version):
    assert parse_version(release) == version


def test_only_the_main_thread_may_attach():
    errors = []

    def check_thread():
        with pytest.raises(RuntimeError) as error:
            require_main_thread()
        errors.append(error)

    thread = threading.Thread(target=check_thread)
    thread.start()
    thread.join()
    assert errors


@pytest.mark.parametrize("source", sorted(CHECKOUT.glob("bpf_src/*.bpf.c")), ids=lambda p: p.name)
def test_every_object_has_the_marker_that_prevents_mutual_probing(source):
    with Skeleton(source.name.removesuffix(".bpf.c")) as skeleton:
        assert skeleton.btf.has_function(MARKER)


def test_every_reason_is_explained():
    assert all(reason.explanation for reason in Reason)
