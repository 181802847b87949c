"""Runs `bpfstat serve` as a subprocess."""

import logging
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from bpfskel.closing import Closing

logging.getLogger(__name__).addHandler(logging.NullHandler())

BPFSTAT = [sys.executable, "-m", "bpfstat"]


def run_bpfstat(*arguments, prefix=(), **options):
    command = [*prefix, *BPFSTAT, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=150, **options)


def wait_until(condition, seconds=30, pause=0.1):
    """Poll `condition` for up to `seconds`, and return its first truthy result."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition is still false after {seconds} s"
        time.sleep(pause)
    return result


def read_process_status(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return {name: value.strip() for name, value in (line.split(":", 1) for line in lines)}


def get_cpu_seconds(pid):
    tasks = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(task.read_text().split()[0]) for task in tasks) / 1e9


def get_exporter_pid(collector_pid):
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError):
            if read_process_status(pid)["PPid"] == str(collector_pid):
                return int(pid)
    return None


class Scrape:
    def __init__(self, text):
        self.text = text
        self.samples = [
            s for family in text_string_to_metric_families(text) for s in family.samples
        ]

    def check_with_promtool(self):
        command = ["promtool", "check", "metrics"]
        result = subprocess.run(command, input=self.text, capture_output=True, text=True)
        assert (result.returncode, result.stdout, result.stderr) == (0, "", "")

    def select(self, name, **labels):
        expected = {key: str(value) for key, value in labels.items()}.items()
        name = name if name.startswith("process_") else f"bpfstat_{name}"
        return [s for s in self.samples if s.name == name and expected <= s.labels.items()]

    def get_value(self, name, **labels):
        """Return the value of the only matching series, or None. `name` omits `bpfstat_`."""
        samples = self.select(name, **labels)
        assert len(samples) <= 1, samples
        return samples[0].value if samples else None

    def find_decreased_since(self, earlier):
        """Return the counter samples whose values are lower than in `earlier`."""
        before = {(s.name, str(s.labels)): s.value for s in earlier.samples}
        counters = (s for s in self.samples if s.name.endswith("_total"))
        return [s for s in counters if s.value < before.get((s.name, str(s.labels)), 0)]


def fetch_fresh_scrape(fetch):
    """Return a scrape collected after this call, since the exporter caches snapshots briefly."""
    called_at = time.monotonic()

    def try_scrape():
        requested_at, scrape = time.monotonic(), Scrape(fetch())
        return requested_at - scrape.get_value("collection_age_seconds") >= called_at and scrape

    return wait_until(try_scrape, seconds=120, pause=0.02)


class Daemon(Closing):
    """A daemon on a free loopback port. Its methods wait until it is listening."""

    def __init__(self, *arguments, command="serve", prefix=(), **options):
        self._directory = tempfile.TemporaryDirectory()
        self._log = Path(self._directory.name, "log")
        argv = [*prefix, *BPFSTAT, *command.split(), "--web.listen-address", "127.0.0.1:0"]
        # Daemons run concurrently, and other users need access to their sockets.
        os.chmod(self._directory.name, 0o711)
        self.socket = Path(self._directory.name, "socket")
        argv += ["--socket", self.socket]
        with self._log.open("w") as log:
            self.process = subprocess.Popen([*argv, *map(str, arguments)], stderr=log, **options)

    def run_client(self, *arguments, prefix=()):
        """Run a command through the socket."""
        assert self.url
        name, *rest = map(str, arguments)
        return run_bpfstat(name, "--socket", self.socket, *rest, prefix=prefix)

    def close(self):
        if not self._log.exists():
            return
        self.process.send_signal(signal.SIGCONT)
        self.stop()
        logging.getLogger(__name__).warning("%s", self.log)  # which pytest shows on failure
        self._directory.cleanup()

    def stop(self, signal_number=signal.SIGTERM):
        self.process.send_signal(signal_number)
        return self.process.wait(timeout=120)

    def reload(self):
        """Send SIGHUP, and return the log output of the reload."""
        before = self.log
        self.process.send_signal(signal.SIGHUP)
        wait_until(lambda: re.search("reloaded|cannot reload", self.log.removeprefix(before)))
        return self.log.removeprefix(before)

    @property
    def log(self):
        return self._log.read_text()

    @property
    def url(self):
        def find_url():
            assert self.process.poll() is None, self.log
            return re.search(r"serving (https?://[^/\s]+)", self.log)

        return wait_until(find_url, seconds=120)[1]

    @property
    def exporter_pid(self):
        """The exporter's PID, or None while no exporter is running."""
        return get_exporter_pid(self.process.pid)

    def scrape(self):
        return fetch_fresh_scrape(self.fetch)

    def fetch(self):
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"{self.url}/metrics", timeout=60) as response:
            return response.read().decode()

    def wait_until(self, name, seconds=60, **labels):
        """Wait until a series with `name` and `labels` is nonzero, and return a fresh scrape."""

        def has_nonzero_sample():
            return any(sample.value for sample in Scrape(self.fetch()).select(name, **labels))

        wait_until(has_nonzero_sample, seconds, pause=0.25)
        return self.scrape()

    def wait_until_probed(self, target):
        return self.wait_until("program_info", prog_id=target.id, method="probe")
