"""Decides which programs must not be probed, because a probe could crash the kernel."""

from ..discover.kernel import Kernel
from ..model.program import Program
from ..model.reasons import Reason


def get_probe_blocker(program: Program, kernel: Kernel | None) -> Reason | None:
    """Return why no probe may be loaded. `kernel` is None if it refuses tracing programs."""
    if program.own:
        return Reason.OWN_PROGRAM
    if not program.function:
        return Reason.NO_BTF
    if not program.jited:
        return Reason.NOT_JITED
    if kernel is None:
        return Reason.KERNEL_REFUSES
    if blocker := get_kernel_probe_blocker(kernel):
        return blocker
    # The verifier dereferences a null pointer when it checks the probe's return code.
    if program.type in ("struct_ops", "lsm") and not kernel.verifies_probes_as_tracing:
        return Reason.UNSAFE_TYPE
    # Any later load of a probe, by any tool, leaves a call to freed code when we detach.
    jumps_to_trampolines = kernel.machine == "x86_64" and kernel.jumps_to_trampolines
    if program.program_arrays and jumps_to_trampolines and not kernel.keeps_trampoline_flags:
        return Reason.UNSAFE_TAIL_CALLER
    # Other programs run inside an RCU read section, which keeps a detached probe alive.
    if program.sleepable is not False and not kernel.frees_probes_safely:
        return Reason.UNSAFE_SLEEPABLE
    # The trampoline would restore only the registers that the prototype declares.
    if program.parameters != 1 and not kernel.checks_main_prototype:
        return Reason.UNSAFE_PROTOTYPE
    if program.type == "tracing" and not kernel.traces_tracing_programs:
        return Reason.TRACING_PROGRAM
    return None


def get_kernel_probe_blocker(kernel: Kernel) -> Reason | None:
    """Return why no fexit program at all may be used on this kernel."""
    if not kernel.has_trampolines:
        return Reason.KERNEL_REFUSES
    return None if kernel.frees_trampolines_safely else Reason.KERNEL_TOO_OLD


def can_time_functions_by_fexit(kernel: Kernel | None) -> bool:
    """A kernel function runs outside any RCU read section, like a sleepable program."""
    return (
        kernel is not None and kernel.frees_probes_safely and not get_kernel_probe_blocker(kernel)
    )
