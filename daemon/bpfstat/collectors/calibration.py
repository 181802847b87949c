"""An empty BPF program. Everything that is measured on it is overhead."""

import time
from collections import deque

from bpfskel import loaded
from bpfskel.closing import Closing
from bpfskel.skeleton import Skeleton

from ..model.snapshot import Estimate
from .arithmetic import summarize_values

FUNCTION = "bpfstat_empty"
BATCHES = 9
RECALIBRATION_SECONDS = 60.0  # since clock speeds and caches change
RARE = 100  # runs per second, below which a program runs with cold caches
# Most batches are short enough to escape interrupts, unless the clock is too coarse for that.
_BATCH_NS = max(100_000, time.clock_getres(time.CLOCK_MONOTONIC) * 1e9)
_MAX_BATCH_SIZE = 1 << 20


class EmptyProgram(Closing):
    def __init__(self) -> None:
        with Skeleton("empty") as skeleton:
            skeleton.load()
            with skeleton.get_program(FUNCTION) as program:
                info = loaded.get_program_info(program.fd)
            self.program = skeleton.get_program(FUNCTION)
        self.id, self.function_id = info.id, info.main_type_id

    def close(self) -> None:
        self.program.close()

    def is_timed(self) -> bool:
        """Return whether the kernel's statistics are enabled, by the sysctl or by a descriptor."""
        before = self.program.get_run_counts()
        self.program.run()
        return self.program.get_run_counts() != before

    def get_batch_size(self) -> int:
        """Return the number of runs per batch. The measurement also warms the caches."""
        runs = 50
        while not (run_ns := min(self.program.run(runs) for _ in range(2))):
            if (runs := 4 * runs) > _MAX_BATCH_SIZE:
                return _MAX_BATCH_SIZE
        return max(int(_BATCH_NS / run_ns), 20)

    def measure_run_ns(self) -> float:
        """Return the duration of one run, including any instrumentation."""
        runs = self.get_batch_size()
        return summarize_values(self.program.run(runs) for _ in range(BATCHES)).value


class Overhead:
    """Recent measurements of one event on the empty program, each the mean of a batch."""

    def __init__(self) -> None:
        self.warm = deque[float](maxlen=5 * BATCHES)
        self.cold = deque[float](maxlen=5)  # of the first run after a pause

    def get_estimate(self, rare: bool = False) -> Estimate:
        """If `rare`, the error includes the additional overhead of cold caches."""
        value, error = summarize_values(self.warm)
        cold_excess = summarize_values(self.cold).value - value if rare else 0.0
        return Estimate(value, max(error, cold_excess))
