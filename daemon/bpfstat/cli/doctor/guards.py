"""Checks which kinds of program cannot be probed safely on this kernel."""

from bpfskel.native import LibraryError

from ...collectors.guards import get_kernel_probe_blocker, get_probe_blocker
from ...discover.kernel import Kernel, get_running_kernel
from ...model.program import Program
from .layout import Check, Verdict

_BASE_PROGRAM = Program(0, "example", "xdp", function="example", sleepable=False)
# Each of these programs triggers one guard.
_EXAMPLES = {
    "struct_ops and LSM programs": _BASE_PROGRAM._replace(type="lsm"),
    "programs that make tail calls": _BASE_PROGRAM._replace(program_arrays=(0,)),
    "sleepable programs": _BASE_PROGRAM._replace(sleepable=True),
    "programs without exactly one parameter": _BASE_PROGRAM._replace(parameters=0),
    "tracing programs": _BASE_PROGRAM._replace(type="tracing"),
}
_REMEDY = "upgrade the kernel; guarded programs are still measured by the other methods"


def check_active_guards() -> list[Check]:
    try:
        return check_kernel_guards(get_running_kernel())
    except LibraryError, OSError:
        return [Check("all programs", Verdict.UNKNOWN, "this check needs libbpf and kernel BTF")]


def check_kernel_guards(kernel: Kernel) -> list[Check]:
    if reason := get_kernel_probe_blocker(kernel):
        return [
            Check("all programs", Verdict.LIMITED, f"not probed: {reason.explanation}", _REMEDY)
        ]
    reasons = {name: get_probe_blocker(program, kernel) for name, program in _EXAMPLES.items()}
    return [
        *(Check(name, Verdict.OK, "no guard is needed") for name in reasons if not reasons[name]),
        *(
            Check(name, Verdict.LIMITED, f"not probed ({reason}): {reason.explanation}", _REMEDY)
            for name, reason in reasons.items()
            if reason
        ),
    ]
