"""Why a program has no probe or run count, or a method is unavailable: codes and explanations."""

from enum import StrEnum, auto


class Reason(StrEnum):
    """Why a selected program has no probe."""

    NO_BTF = auto()
    NOT_JITED = auto()
    OWN_PROGRAM = auto()
    KERNEL_REFUSES = auto()
    KERNEL_TOO_OLD = auto()
    UNSAFE_TYPE = auto()
    UNSAFE_TAIL_CALLER = auto()
    UNSAFE_SLEEPABLE = auto()
    UNSAFE_PROTOTYPE = auto()
    TRACING_PROGRAM = auto()
    LIBXDP_SELF_TEST = auto()
    EXCLUDED = auto()
    TAIL_CALLED = auto()
    PENDING = auto()
    TOO_HOT = auto()
    OVER_BUDGET = auto()
    PROBE_FULL = auto()
    REPLACED = auto()
    TRAMPOLINE_FULL = auto()
    NO_RESOURCES = auto()
    OWNER_GONE = auto()
    ATTACH_FAILED = auto()

    @property
    def explanation(self) -> str:
        return _EXPLANATIONS[self]


_EXPLANATIONS: dict[str, str] = {
    Reason.NO_BTF: "it was loaded without BTF for its functions; if it is yours, compile with -g",
    Reason.NOT_JITED: "it has no machine code on this host; set net.core.bpf_jit_enable=1",
    Reason.OWN_PROGRAM: "it is part of a bpfstat",
    Reason.KERNEL_REFUSES: "this kernel refuses fentry and fexit programs; see `bpfstat doctor`",
    Reason.KERNEL_TOO_OLD: "fexit can crash this kernel; upgrade to 5.10.28 or later",
    Reason.UNSAFE_TYPE: "probing struct_ops or LSM programs can crash kernels before 5.18",
    Reason.UNSAFE_TAIL_CALLER: "probing a program that makes tail calls can crash x86-64 kernels "
    "from 6.19 to 7.2.5; upgrade",
    Reason.UNSAFE_SLEEPABLE: "removing a probe from a sleepable program can crash kernels before "
    "7.2.10",
    Reason.UNSAFE_PROTOTYPE: "its main function must take exactly one parameter on kernels before "
    "6.8",
    Reason.TRACING_PROGRAM: "kernels before 6.8 do not let tracing programs be traced",
    Reason.LIBXDP_SELF_TEST: "libxdp tests the kernel with a program of this name, and a probe "
    "would make that test fail; select it by name or id",
    Reason.EXCLUDED: "the daemon's settings exclude it",
    Reason.TAIL_CALLED: "it is only reached by tail calls, which bypass probes",
    Reason.PENDING: "it is new, and will be probed within seconds",
    Reason.TOO_HOT: "it runs too often to probe within the budget; select it by name or id",
    Reason.OVER_BUDGET: "it runs too often to probe within the daemon's budget; measure as root, "
    "or ask for a higher budget",
    Reason.PROBE_FULL: "other measurements use all the events or filters of its probe; try later",
    Reason.REPLACED: "an extension has replaced its main function; probe the extension",
    Reason.TRAMPOLINE_FULL: "other tools hold all its fentry and fexit slots; stop one of them",
    Reason.NO_RESOURCES: "out of descriptors or memory; raise the limits or select fewer programs",
    Reason.OWNER_GONE: "its owner has released it",
    Reason.ATTACH_FAILED: "the kernel rejected the probe; the log has the error",
    # Why a method is unavailable
    "refused": "the kernel refused it; see `bpfstat doctor`",
    "failed": "an internal error occurred; see the log",
    "addresses_hidden": "programs' addresses are hidden; grant CAP_SYSLOG, and keep "
    "kernel.kptr_restrict below 2",
    "isolated_cpus": "switching it would interrupt isolated CPUs; allow that with --isolated-cpus, "
    "or once only with --budget 100",
    "throttled": "kernel.perf_event_max_sample_rate is too low; raise it",
    "shallow_stacks": "kernel.perf_event_max_stack is too low; raise it to 32 or more",
    # Why a program has no run count
    "below_resolution": "it runs too often to be counted, and is too short for its runs to be "
    "estimated from samples",
    "not_sampled": "it runs too often to be counted, and samples cannot see it",
    "few_windows": "the budget allows too few counting windows; measure for longer",
}


def explain_reason(code: str) -> str:
    """Return "cause; remedy", or only the cause. An unknown `code` is returned unchanged."""
    return _EXPLANATIONS.get(code, code)
