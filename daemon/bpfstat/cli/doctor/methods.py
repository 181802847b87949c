"""Measures the bundled demo program with each method, to check which methods work."""

import re
import time
from collections.abc import Callable
from dataclasses import replace

from bpfskel import loaded
from bpfskel.programs import ProgramFd
from bpfskel.skeleton import Skeleton

from ...config.selectors import parse_selectors
from ...config.settings import MeasurementConfig, Rule, Settings
from ...engine.local import LocalEngine
from ...model.counters import RUNS, SAMPLES, TIMED_BY_KERNEL, CounterKey, Method
from ...model.reasons import Reason, explain_reason
from ...model.snapshot import Snapshot
from .host import read_sysctl
from .layout import Check, Verdict

_PROGRAM, _RUNS = "demo_checksum", 100
_SAMPLING_SECONDS = 5
_POLICY_HINT = "check that no seccomp filter, SELinux or BPF LSM policy forbids"
_REFUSAL_REMEDIES = {
    Method.KERNEL: f"{_POLICY_HINT} bpf()",
    Method.SAMPLE: f"{_POLICY_HINT} perf_event_open() (CRI-O's does without CAP_PERFMON), that the "
    "kernel has CONFIG_PERF_EVENTS, and the limit on locked memory below",
    Method.PROBE: "use a kernel with CONFIG_DEBUG_INFO_BTF, CONFIG_BPF_EVENTS and "
    f"CONFIG_DYNAMIC_FTRACE (on arm64, 6.0 or later), and {_POLICY_HINT} tracing programs; "
    "--log.level debug shows libbpf's messages",
}
_REFUSALS = ("refused", Reason.KERNEL_REFUSES, Reason.ATTACH_FAILED)
_SYSCTL_NAME = re.compile(r"\b(kernel|net\.core)\.\w+")


def list_skipped_checks() -> list[Check]:
    return [Check(method, Verdict.UNKNOWN, "skipped: no access") for method in _REFUSAL_REMEDIES]


def check_methods() -> list[Check]:
    try:
        with Skeleton("demo") as skeleton:
            skeleton.keep_only(_PROGRAM)
            skeleton.load()
            with skeleton.get_program(_PROGRAM) as program, LocalEngine(Settings()) as engine:
                return _MethodChecker(engine, program).run()
    except OSError as error:
        detail = error.strerror or str(error)
        return [
            Check(method, Verdict.NO, detail, _REFUSAL_REMEDIES[method])
            for method in _REFUSAL_REMEDIES
        ]


class _MethodChecker:
    def __init__(self, engine: LocalEngine, program: ProgramFd) -> None:
        self._engine, self._program = engine, program
        self._program_id = loaded.get_program_info(program.fd).id
        self._measurement = MeasurementConfig(labels=False, max_programs=1 << 30)
        self._handle = engine.add(self._measurement)

    def run(self) -> list[Check]:
        return [self._check_statistics(), self._check_samples(), self._check_probe()]

    def _check_statistics(self) -> Check:
        snapshot, run_count = self._measure(TIMED_BY_KERNEL, lambda: self._program.run(_RUNS))
        # At a high run rate the statistics are enabled in windows, which may miss these runs.
        if Method.KERNEL in snapshot.unavailable or Method.KERNEL not in snapshot.run_costs:
            return _build_failed_check(
                Method.KERNEL, snapshot.unavailable.get(Method.KERNEL, "refused")
            )
        overhead_ns = snapshot.run_costs[Method.KERNEL] * 1e9
        detail = f"counted {run_count:.0f} runs; adds {overhead_ns:.0f} ns to each"
        return Check(Method.KERNEL, Verdict.OK, detail)

    def _check_samples(self) -> Check:
        deadline = time.monotonic() + _SAMPLING_SECONDS
        while time.monotonic() < deadline:
            snapshot, sample_count = self._measure(SAMPLES, lambda: self._program.run(50 * _RUNS))
            if reason := snapshot.unavailable.get(Method.SAMPLE):
                return _build_failed_check(Method.SAMPLE, reason)
            if sample_count:
                return Check(Method.SAMPLE, Verdict.OK, "sampled a run")
        detail = f"the sampler runs, but recorded no sample in {_SAMPLING_SECONDS} s"
        return Check(Method.SAMPLE, Verdict.UNKNOWN, detail, "try on a CPU that is not isolated")

    def _check_probe(self) -> Check:
        rules = (Rule(parse_selectors([str(self._program_id)])),)
        self._engine.change(self._handle, replace(self._measurement, rules=rules))
        snapshot, run_count = self._measure(RUNS, lambda: self._program.run(_RUNS))
        for row in snapshot.rows:
            if row.identity.id == self._program_id and row.unprobed:
                return _build_failed_check(Method.PROBE, row.unprobed[0])
        detail = f"counted {run_count:.0f} of {_RUNS} runs"
        if round(run_count) != _RUNS:
            return Check(Method.PROBE, Verdict.NO, detail, _REFUSAL_REMEDIES[Method.PROBE])
        overhead_ns = snapshot.run_costs[Method.PROBE] * 1e9
        detail += f"; adds {overhead_ns:.0f} ns to each timed run"
        return Check(Method.PROBE, Verdict.OK, detail)

    def _measure(self, key: CounterKey, work: Callable[[], object]) -> tuple[Snapshot, float]:
        """Return a snapshot taken after `work`, and the increase of the program's counter `key`."""
        values = []
        for step in (lambda: None, work):
            step()
            self._engine.collect()
            snapshot = self._engine.take_snapshot(self._handle)
            rows = (row for row in snapshot.rows if row.identity.id == self._program_id)
            values.append(sum(row.totals.get(key, 0.0) for row in rows))
        return snapshot, values[1] - values[0]


def _build_failed_check(method: Method, reason: str) -> Check:
    cause, _, remedy = explain_reason(reason).partition("; ")
    if reason in _REFUSALS or not remedy:
        remedy = _REFUSAL_REMEDIES[method]
    elif sysctl := _SYSCTL_NAME.search(cause + " " + remedy):
        remedy += f" (it is {read_sysctl(sysctl[0])})"
    verdict = Verdict.LIMITED if reason == "isolated_cpus" else Verdict.NO
    return Check(method, verdict, cause, remedy)
