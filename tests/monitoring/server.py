"""A real Prometheus, with the shipped rules, that scrapes real daemons."""

import json
import math
import re
import subprocess
import tempfile
import time
import urllib.parse
import urllib.request
from pathlib import Path

from bpfskel.closing import Closing
from tests.support.daemon import wait_until

from .promtool import RULE_FILES


class Prometheus(Closing):
    """`jobs` maps job names to daemons. `scrape_configs` defines additional jobs."""

    def __init__(self, jobs, scrape_configs=(), program="prometheus", interval="1s"):
        self._directory = tempfile.TemporaryDirectory()
        directory = Path(self._directory.name)
        targets = {job: daemon.url.removeprefix("http://") for job, daemon in jobs.items()}
        config = {
            "global": {"scrape_interval": interval, "evaluation_interval": interval},
            "rule_files": list(map(str, RULE_FILES)),
            "scrape_configs": [
                {"job_name": job, "static_configs": [{"targets": [target]}]}
                for job, target in targets.items()
            ]
            + list(scrape_configs),
        }
        (directory / "prometheus.yml").write_text(json.dumps(config))
        self._log = directory / "log"
        with self._log.open("w") as log:
            command = [program, "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
            command.append("--web.listen-address=127.0.0.1:0")
            self._process = subprocess.Popen(command, cwd=directory, stderr=log)

    def close(self):
        self._process.kill()
        self._process.wait()
        self._directory.cleanup()

    def get(self, path, **parameters):
        def find_address():
            log = self._log.read_text()
            assert self._process.poll() is None, log
            return "Server is ready" in log and re.search(r'"Listening on" address=(\S+)', log)

        url = f"http://{wait_until(find_address, 120)[1]}/api/v1/{path}"
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"{url}?{urllib.parse.urlencode(parameters)}", timeout=60) as response:
            return json.load(response)["data"]

    def get_values(self, query):
        values = [float(sample["value"][1]) for sample in self.get("query", query=query)["result"]]
        assert all(map(math.isfinite, values)), query
        return values

    def wait_until_only_empty(self, expected, queries):
        """Wait until only `expected` names have empty `queries`. A late scrape hides all series."""
        empty = {(name, query) for name in queries for query in queries[name]}
        deadline = time.monotonic() + 120
        while True:
            empty = {(name, query) for name, query in empty if not self.get_values(query)}
            names = {name for name, _ in empty}
            if names <= expected or time.monotonic() > deadline:
                break
            time.sleep(0.5)
        assert names == expected, names ^ expected

    def get_rule_errors(self):
        groups = self.get("rules")["groups"]
        return [r["lastError"] for group in groups for r in group["rules"] if r.get("lastError")]
