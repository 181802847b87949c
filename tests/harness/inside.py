"""In a guest, this plugin runs the tests that the host names, and sends it the reports."""

import gc
import json
from pathlib import Path

import pytest

JOB = Path("/.job")


class Reporter:
    def __init__(self, config):
        self._config = config
        self._node_ids = json.loads((JOB / "tests").read_text())
        self._paths = {config.rootpath / node_id.split("::")[0] for node_id in self._node_ids}

    def pytest_ignore_collect(self, collection_path):
        if collection_path.suffix == ".py" and collection_path not in self._paths:
            return True
        return None

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        collected = {item.nodeid: item for item in items}
        if missing := [nodeid for nodeid in self._node_ids if nodeid not in collected]:
            self._config.get_terminal_writer().line(f"Not collected in the guest: {missing}")
        items[:] = [collected[nodeid] for nodeid in self._node_ids if nodeid in collected]

    def pytest_collection_finish(self):
        # Under emulation, a full collection of the imported modules takes seconds, and the leak
        # check runs one after most tests.
        gc.freeze()
        gc.enable()

    def pytest_runtest_logreport(self, report):
        record = {
            "report": self._config.hook.pytest_report_to_serializable(
                config=self._config, report=report
            ),
            "console_size": (JOB / "console").stat().st_size,
        }
        with open(JOB / "reports", "a") as file:
            file.write(json.dumps(record, default=str) + "\n")


def pytest_configure(config):
    gc.disable()  # until the test modules are imported
    config.pluginmanager.register(Reporter(config))
