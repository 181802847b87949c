"""The manual's commands for tracing a service's slowdown to an agent."""

import json
import subprocess

import pytest

from tests.support.costs import AGENTS, run_agent
from tests.support.daemon import run_bpfstat
from tests.support.hooks import WORKLOAD, build_cgroup_prefix, create_cgroup


@pytest.mark.slow
def test_the_commands_name_the_agent_and_the_charged_service(keep, serve):
    keep(run_agent(AGENTS["syscount"]))
    service = keep(create_cgroup("system.slice/web.service"))
    workload = subprocess.Popen([*build_cgroup_prefix(service), WORKLOAD, "getppid", "600000"])
    try:
        daemon = serve()
        scrape = daemon.wait_until(
            "cgroup_cpu_seconds_total", cgroup="web.service", owner="syscount"
        )
        scrape.check_with_promtool()
        assert scrape.get_value("owner_cpu_seconds_total", owner="syscount", part="hooks") > 0
        top = run_bpfstat("top", "--url", daemon.url, "-n", 1, "--by", "cgroup", "--json")
        top_cgroup = json.loads(top.stdout)["cgroups"][0]
        assert (top_cgroup["cgroup"], list(top_cgroup["owners"])) == ("web.service", ["syscount"])
    finally:
        workload.kill()
        workload.wait()
    stat = run_bpfstat("stat", "-b", "owner:sys*", "-e", "runs", "--timeout", 100)
    assert stat.returncode == 0, stat.stderr
    assert stat.stderr.count("time in the hooks of sys_enter") == 1
