"""A batch runs one guest's tests in one boot, or in more if a test crashes the guest."""

import json
import time
import traceback
from concurrent.futures import Future

import pytest

from . import debian, machine

# The host waits this much longer than a test's timeout before it reports a kernel hang.
_GRACE_SECONDS = 60
# A guest's clock runs this much slower, at worst, while it counts instructions.
_ICOUNT_SLOWDOWN = 3
# Booting and collecting the tests may take this long.
_START_SECONDS = 600
# After its last test, a guest has this long to exit pytest. Its results count even if it does not.
_EXIT_SECONDS = 15
_UNUSED_PLUGINS = ("cacheprovider", "doctest", "junitxml", "pastebin", "stepwise", "unittest")


class Batch:
    def __init__(self, guest, items):
        self._guest = guest
        self._config = items[0].config
        self._pending = {item.nodeid: item for item in items}
        self._results = {item.nodeid: Future() for item in items}
        self._timeouts = {item.nodeid: self._get_timeout_seconds(item) for item in items}
        self._cancelled = False

    def wait_for_reports(self, item):
        """Wait for a test's reports. Those of the last test come only after the guest stops."""
        return self._results[item.nodeid].result()

    def cancel(self):
        self._cancelled = True

    def run(self):
        try:
            while self._pending and not self._cancelled:
                self._boot_guest()
        except debian.PackageNotFoundError as error:
            self._finish_pending("skipped" if self._guest.optional else "failed", str(error))
        except Exception:
            self._finish_pending("failed", traceback.format_exc())

    def _boot_guest(self):
        files = {"tests": json.dumps(list(self._pending)), "reports": ""}
        reports, console_offset, started = [], 0, False
        root = self._config.rootpath
        with machine.boot_guest(
            self._guest, self._build_command(), cwd=root, files=files
        ) as instance:
            for record in self._iter_records(instance):
                started = True
                report = self._config.hook.pytest_report_from_serializable(
                    config=self._config, data=record["report"]
                )
                reports.append(report)
                if report.when == "teardown" and len(self._pending) > 1:
                    console = instance.read("console", console_offset, record["console_size"])
                    console_offset = record["console_size"]
                    self._finish_test(reports, console)
                    reports = []
            console = instance.read("console", console_offset)
            log_tail = instance.read_log_tail()
        if reports and reports[-1].when == "teardown":
            self._finish_test(reports, console)
        elif started:
            item = self._pending[reports[0].nodeid] if reports else self._get_next_item()
            message = f"The guest crashed, hung or exited pytest during this test.\n{log_tail}"
            self._finish_test([self._make_report(item, "failed", message)])
        else:
            self._finish_pending("failed", f"The guest ran no test.\n{log_tail}")

    def _iter_records(self, instance):
        """Yield the guest's reports until it stops or its next report times out."""
        text, is_running, reported_at = "", True, time.monotonic()
        timeout = _START_SECONDS
        while is_running and not self._cancelled:
            is_running = instance.poll_running() and time.monotonic() - reported_at < timeout
            *lines, text = (text + instance.read_appended("reports")).split("\n")
            for line in lines:
                record, reported_at = json.loads(line), time.monotonic()
                is_exiting = len(self._pending) == 1 and record["report"]["when"] == "teardown"
                yield record
                timeout = (
                    _EXIT_SECONDS if is_exiting else self._timeouts[self._get_next_item().nodeid]
                )

    def _build_command(self):
        option = self._config.option
        command = ["python", "-m", "pytest", "--disable-plugin-autoload", "-ptimeout"]
        command += [f"-pno:{plugin}" for plugin in _UNUSED_PLUGINS]
        command += ["--basetemp=/tmp/pytest-guest", "--continue-on-collection-errors"]
        command += [f"--tb={option.tbstyle}", f"--verbosity={option.verbose}"]
        command += ["--showlocals"] * option.showlocals
        command += [f"--timeout={option.timeout}"] * (option.timeout is not None)
        # Directories, because pytest scans a file's whole directory again for each file argument.
        return [*command, *dict.fromkeys(item.path.parent for item in self._pending.values())]

    def _get_timeout_seconds(self, item):
        marker = item.get_closest_marker("timeout")
        default = self._config.option.timeout or self._config.getini("timeout")
        limit = float(marker.args[0] if marker else default or 0) or float("inf")
        return limit * (_ICOUNT_SLOWDOWN if self._guest.icount else 1) + _GRACE_SECONDS

    def _get_next_item(self):
        return next(iter(self._pending.values()))

    def _finish_test(self, reports, console=""):
        item = self._pending.pop(reports[0].nodeid)
        if machine.has_kernel_error(console):
            message = f"The guest's kernel logged an error:\n{console}"
            reports.append(self._make_report(item, "failed", message, when="teardown"))
        self._results[item.nodeid].set_result(reports)

    def _finish_pending(self, outcome, message):
        for item in list(self._pending.values()):
            self._finish_test([self._make_report(item, outcome, message)])

    def _make_report(self, item, outcome, message, when="call"):
        if outcome == "skipped":
            message = (str(item.path), item.location[1] + 1, f"optional guest: {message}")
        return pytest.TestReport(item.nodeid, item.location, {}, outcome, message, when)
