"""Clients of the daemon's socket that share its probes."""

import json
import subprocess
from contextlib import contextmanager

import pytest

from bpfskel import loaded
from bpfstat.model.counters import RUNS, CounterKey, CounterKind
from bpfstat.model.reasons import Reason
from tests.support import soak
from tests.support.clients import Client
from tests.support.daemon import BPFSTAT, run_bpfstat, wait_until
from tests.support.service import run_service, scrape
from tests.support.stat import CommandResult
from tests.support.targets import run_shell
from tests.support.traffic import Traffic
from tests.support.users import build_user_prefix

DROPPED = CounterKey(CounterKind.DROPPED, filter="f")


def list_link_ids():
    return set(loaded.iter_ids(loaded.ObjectKind.LINK))


@contextmanager
def start_measuring_client(uid, command_line, *arguments):
    """Yield a group member's client, without --socket, once it counts. It exits on stdin EOF."""
    command = [
        *build_user_prefix(uid, "bpfstat"),
        *BPFSTAT,
        *command_line.split(),
        *arguments,
        "--",
        "cat",
    ]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as client:
        print(file=client.stdin, flush=True)
        assert client.stdout.readline() == "\n", client.stderr.read()
        yield client


def read_matched_and_dropped(client):
    result = CommandResult(0, *client.communicate())
    return result.get_values("runs") + result.get_values("dropped")


def get_status(client, handle, target):
    [row] = (row for row in client.take_snapshot(handle).rows if row.identity.id == target.id)
    return row.members[0], row.counters


def add_probed_query(client, target, **query):
    handle = client.add(select=(str(target.id),), **query)
    wait_until(lambda: get_status(client, handle, target)[0].unprobed is None)
    return handle


@pytest.mark.guests("6.1")
@pytest.mark.timeout(600)
def test_users_filter_one_program_under_systemd(load, keep):
    target = load("work_0")
    keep(run_service(""))
    idle_links, stat = list_link_ids(), f"stat -j -b {target.id} -e runs --filter"
    first = keep(start_measuring_client(60001, stat, "cpu == 0"))
    single_client_link_count = len(list_link_ids())
    target.run_on(0, 100)
    second = keep(start_measuring_client(60002, stat, "cpu == 1"))
    assert len(list_link_ids()) == single_client_link_count > len(idle_links)
    target.run_on(0, 20), target.run_on(1, 3)
    assert read_matched_and_dropped(first) == [120, 3]

    third = keep(start_measuring_client(60003, f"latency -j -b {target.id} --filter", "cpu == 0"))
    target.run_on(0, 7), target.run_on(1, 50)
    histogram = json.loads(third.communicate()[0])
    assert (histogram["count"], histogram["dropped"]) == (7, 50)
    assert read_matched_and_dropped(second) == [53, 27]
    assert scrape().get_value("program_runs_total", prog_id=target.id) == 180

    refused = run_bpfstat("list", prefix=build_user_prefix(60004, group=None))
    assert (refused.returncode, refused.stderr.count("\n")) == (1, 1)
    assert "the group bpfstat may use the daemon; ask an administrator" in refused.stderr
    log = run_shell("journalctl --unit bpfstat --output cat")
    assert all(f"(uid {uid}, pid" in log for uid in (60001, 60002, 60003))

    keep(start_measuring_client(60001, stat, "cpu == 0")).kill()
    wait_until(lambda: not scrape().select("program_info", prog_id=target.id, method="probe"))
    wait_until(lambda: len(list_link_ids()) <= len(idle_links))


@soak.extended_timeout
@pytest.mark.slow
def test_transient_clients_do_not_affect_another_clients_count(load, serve, keep):
    target, daemon = load("work_0"), serve("--budget", 100)
    persistent_client = keep(Client(daemon))
    handle = add_probed_query(persistent_client, target, filters={"f": "cpu == 0"})
    before = len(list_link_ids()), soak.count_descriptors(daemon.process.pid)
    with Traffic(target, batch=5, pause=0.001, cpu=0) as traffic:
        for round_index in soak.iter_rounds(4, 60):
            with Client(daemon) as transient:
                query = {"events": ("faults",) * (round_index % 2), "filters": {"f": "cpu == 1"}}
                other = add_probed_query(transient, target, **query)
                wait_until(lambda: get_status(transient, other, target)[1][DROPPED])  # noqa: B023
    counters = get_status(persistent_client, handle, target)[1]
    assert counters[RUNS._replace(filter="f")] == traffic.runs
    assert counters[DROPPED] == 0
    wait_until(lambda: (len(list_link_ids()), soak.count_descriptors(daemon.process.pid)) <= before)


@pytest.mark.slow
def test_a_client_stays_within_the_daemons_exclude_and_budget(load, serve, keep):
    excluded, hot = load("work_1000"), load("work_0")
    daemon = serve("--exclude", "work_1000", "--budget", 0.1)
    client = keep(Client(daemon))
    with Traffic(hot):
        daemon.wait_until("program_observations_total", prog_id=hot.id, method="kernel")
        handle = client.add(select=(str(excluded.id), str(hot.id)))
        wait_until(lambda: get_status(client, handle, hot)[0].unprobed is Reason.OVER_BUDGET)
        assert get_status(client, handle, excluded)[0].unprobed is Reason.EXCLUDED
        wait_until(lambda: not daemon.scrape().select("program_info", method="probe"))


@pytest.mark.slow
def test_a_filter_over_budget_is_refused_and_the_daemons_probe_stays(load, serve, keep):
    hot = load("work_0")
    daemon = serve("-b", hot.id, "--budget", 0.1)
    client = keep(Client(daemon))
    daemon.wait_until_probed(hot)
    with Traffic(hot):
        daemon.wait_until("program_runs_total", prog_id=hot.id)
        before, handle = (
            list_link_ids(),
            client.add(select=(str(hot.id),), filters={"f": "cpu == 0"}),
        )
        wait_until(lambda: get_status(client, handle, hot)[0].unprobed is Reason.OVER_BUDGET)
        add_probed_query(client, hot)
        assert before <= list_link_ids()
