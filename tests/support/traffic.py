"""Runs a program in a background thread, while the engine runs in the main thread."""

import os
import threading
import time

from bpfskel.closing import Closing


class Traffic(Closing):
    """Bursts of `batch` runs, `pause` seconds apart or starting every `period` seconds."""

    def __init__(self, target, batch=2000, pause=0.0, cpu=None, period=0.0):
        self.runs, self._period = 0, period
        self.started_at = time.monotonic()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run_batches, args=(target, batch, pause, cpu))
        self._thread.start()

    def close(self):
        self._stopped.set()
        self._thread.join()

    def _get_delay(self, batch):
        return max(self.started_at + self.runs / batch * self._period - time.monotonic(), 0)

    def _run_batches(self, target, batch, pause, cpu):
        if cpu is not None:
            os.sched_setaffinity(0, {cpu})
        cpu_time = time.thread_time()
        while not self._stopped.wait(pause or self._get_delay(batch)):
            target.run(batch)
            self.runs += batch
        self.seconds = time.monotonic() - self.started_at
        self.cpu_seconds = time.thread_time() - cpu_time
