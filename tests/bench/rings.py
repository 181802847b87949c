"""The default daemon's CPU time on a large, busy host, with synthetic CPUs and samples."""

import random
import tempfile
import threading
import time
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import numpy as np
from prometheus_client import CollectorRegistry, generate_latest

from bpfskel import loaded, perf
from bpfstat import cpus
from bpfstat.collectors.samples import streams
from bpfstat.discover import access, cpu_state, listing
from bpfstat.exporter.prometheus import SnapshotCollector
from bpfstat.model.counters import SAMPLES
from tests.support.records import pack_sample
from tests.support.watching import Watch

from .report import print_heading, print_result
from .scale import SCRAPE_SECONDS, SECONDS, load_programs

CPU_COUNT, PROGRAM_COUNT = 256, 1000
KERNEL_TEXT_ADDRESS = 0xFFFFFFFF81000000
TIME_WORD_INDEX = 2


class FakeEvent:
    """A sampling event with an in-memory ring. `set_period` calls a real event on another CPU."""

    def __init__(self, real_event, cpu, period, size, stacks):
        self._real_event, self.period, self._pending_samples = real_event, period, 0.0
        self._records = [
            np.frombuffer(pack_sample(stack, cpu=cpu), np.uint64).copy() for stack in stacks
        ]
        self._memory = memoryview(bytearray(4096 + size))
        self.event, self.ring = self, perf.Ring(self, size)

    def map_memory(self, _size):
        return self._memory

    def set_period(self, period):
        self.period = period
        self._real_event.set_period(10**9)

    def close(self):
        pass

    def write(self, seconds):
        self._pending_samples += seconds * 1e9 / self.period
        control, data = self.ring._control, np.frombuffer(self.ring._data, np.uint64)
        while self._pending_samples >= 1:
            record, self._pending_samples = random.choice(self._records), self._pending_samples - 1
            record[TIME_WORD_INDEX] = time.monotonic_ns()
            data.put(range(control[128] // 8, control[128] // 8 + len(record)), record, "wrap")
            control[128] += record.nbytes


def make_stacks(addresses):
    """Return stacks: 50% in user code, 25% in the kernel and 25% in a program at `addresses`."""
    kernel = [KERNEL_TEXT_ADDRESS + 64 * frame for frame in range(20)]
    in_programs = [[*kernel[:2], random.choice(addresses), *kernel[2:]] for _ in range(8)]
    return [[]] * 16 + [kernel] * 8 + in_programs


def patch_cpu_files(stack):
    root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    for cpu in range(CPU_COUNT):
        (root / f"cpu{cpu}/topology").mkdir(parents=True)
    for name in ("online", "possible"):
        (root / name).write_text(f"0-{CPU_COUNT - 1}\n")
    times = "".join(f"cpu{cpu} 91234 12 34567 100 0 0 456 0 0 0\n" for cpu in range(CPU_COUNT))
    (root / "stat").write_text(f"cpu 0\n{times}intr 0\n")
    stack.enter_context(mock.patch.object(cpus, "SYSFS", root))
    cpus.get_slot_count.cache_clear()
    open_stat = lambda _, mode: open(root / "stat", mode)  # noqa: E731, SIM115
    stack.enter_context(mock.patch.object(cpu_state, "open", open_stat, create=True))


def main(stack):
    targets, events = stack.enter_context(load_programs(PROGRAM_COUNT))[::5], []
    addresses = [loaded.get_program_info(target.fd).code[0][0] for target in targets]
    real_event = perf.PerfEvent(perf.TYPE_SOFTWARE, perf.CPU_CLOCK, cpu=0, sample_period=10**9)
    stack.enter_context(real_event)

    def make_sampling_event(_event, cpu, period, size):
        events.append(FakeEvent(real_event, cpu, period, size, make_stacks(addresses)))
        return events[-1]

    patch_cpu_files(stack)
    for module, name, fake in [
        (streams, "SamplingEvent", make_sampling_event),
        (listing, "_LoadEvent", lambda cpu, _: FakeEvent(real_event, cpu, 1, 8192, [])),
    ]:
        stack.enter_context(mock.patch.object(module, name, fake))
    engine, stopped = stack.enter_context(Watch(budget=0.01, interval=1)), threading.Event()

    def generate_load():
        written_at = time.monotonic()
        while not stopped.wait(0.25):
            seconds, written_at = time.monotonic() - written_at, time.monotonic()
            for event in events:
                event.write(seconds)
            for target in targets:
                target.run()

    writer = threading.Thread(target=generate_load)
    writer.start()
    stack.callback(writer.join)
    stack.callback(stopped.set)
    registry = CollectorRegistry()
    registry.register(SnapshotCollector(engine.take_snapshot))
    engine.run_for(5)
    sample_count = sum(row.counters.get(SAMPLES, 0) for row in engine.get_rows())
    started_at, cpu_time = time.monotonic(), time.thread_time()
    for _ in range(SECONDS // SCRAPE_SECONDS):
        engine.run_for(SCRAPE_SECONDS)
        engine.collect()
        generate_latest(registry)
    cpu_percent = 100 * (time.thread_time() - cpu_time) / (time.monotonic() - started_at)
    sample_count = sum(row.counters.get(SAMPLES, 0) for row in engine.get_rows()) - sample_count
    note = f"{4 * sample_count / SECONDS:,.0f} samples per second"
    print_result(
        f"{PROGRAM_COUNT:,} programs, a fifth of them running: CPU",
        cpu_percent,
        "%",
        at_most=2,
        note=note,
    )


if __name__ == "__main__":
    access.raise_limits()
    print_heading(f"The default daemon on {CPU_COUNT} busy CPUs (synthetic rings, this host)")
    with ExitStack() as resources:
        main(resources)
