"""Measuring without root, through the daemon's socket."""

import json
import os
import random
import re
import signal
import socket
import subprocess
import threading
from contextlib import suppress

import pytest
from msgspec import msgpack

from bpfstat import __version__
from bpfstat.config.settings import Settings
from bpfstat.engine.local import LocalEngine
from bpfstat.errors import UserError
from bpfstat.ipc import protocol, server, wire
from bpfstat.limits import MAX_CLIENTS
from bpfstat.model.counters import RUNS
from tests.support import profiles, soak
from tests.support.clients import Client, frame_message
from tests.support.daemon import BPFSTAT, Daemon, read_process_status, run_bpfstat, wait_until
from tests.support.stat import CommandResult
from tests.support.targets import load_without_btf
from tests.support.traffic import Traffic
from tests.support.users import GROUP, build_user_prefix

ANN, OUTSIDER = build_user_prefix(60001), build_user_prefix(60002, group=None)


@pytest.fixture
def daemon(serve):
    return serve("--socket-group", GROUP, "--budget", 100)


def get_stdout(result):
    assert result.returncode == 0, result.stderr
    return result.stdout


def get_refusal(result):
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1), result
    return result.stderr


def test_a_group_member_gets_the_same_output_as_root(daemon, load):
    target = load("work_0")

    def find_entry(result):
        return next(item for item in json.loads(get_stdout(result)) if item["id"] == target.id)

    assert find_entry(daemon.run_client("list", "--json", prefix=ANN)) == find_entry(
        run_bpfstat("list", "--json")
    )
    assert re.search(
        rf"(?m)^ *{target.id} +work_0 ", get_stdout(daemon.run_client("list", prefix=ANN))
    )
    assert re.search(r"a user \(uid 60001, pid \d+\) lists the programs", daemon.log)
    assert "work_0" in get_stdout(daemon.run_client("top", "-n", 1, prefix=ANN))

    with profiles.run_busy_xdp("xdp_maps"):
        member_maps = json.loads(get_stdout(daemon.run_client("maps", "--json", prefix=ANN)))
        root_maps = json.loads(get_stdout(run_bpfstat("maps", "--json")))
        flags = "-b", "xdp_maps", "--timeout", 2000, "--format", "folded"
        folded = get_stdout(daemon.run_client("profile", *flags, prefix=ANN))
    member_maps, root_maps = (
        {(m["id"], m["name"]) for m in output["maps"] if m["id"]}
        for output in (member_maps, root_maps)
    )
    assert member_maps == root_maps != set()
    assert re.search(r"(?m)^xdp_maps;.*\.bpf\.c:\d+;map:\w+;.*htab_map", folded)


def test_stat_counts_exactly_and_runs_its_command_as_the_user(daemon, load):
    target = load("work_0")
    daemon.scrape()
    target.run(999)
    flags = f"stat --socket {daemon.socket} -b {target.id} -e runs -j -- sh -c"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [*ANN, *BPFSTAT, *flags.split(), "echo $(id -u) $PPID; read -r _; exit 3"]
    with subprocess.Popen(command, text=True, **pipes) as client:
        assert client.stdout.readline() == f"60001 {client.pid}\n"
        with open(f"/proc/{client.pid}/maps") as mapped:
            assert not re.search("libbpf|numpy", mapped.read())
        target.run(123)
        output = client.communicate("\n")
    assert (client.returncode, CommandResult(3, *output).get_values("runs")) == (3, [123])
    assert f"(uid 60001, pid {client.pid}) probes {target.id}" in daemon.log


@pytest.mark.parametrize("command", ["list", "maps", "top -n 1", "profile --timeout 100"])
def test_a_client_imports_neither_libbpf_nor_numpy(command, daemon):
    trace_imports = ("env", "PYTHONPROFILEIMPORTTIME=1", "LD_DEBUG=files")
    result = daemon.run_client(*command.split(), prefix=(*ANN, *trace_imports))
    assert result.returncode == 0
    assert re.search(r"(?s)libc\.so.*bpfstat\.ipc", result.stderr)
    assert not re.search(r"libbpf|\bnumpy\b", result.stderr)


def test_a_non_member_is_refused_with_a_remedy(daemon):
    with_dac_override = build_user_prefix(60002, group=None, capability="dac_override")
    for prefix in (OUTSIDER, with_dac_override):
        for command in ("list", "stat -b all"):
            message = get_refusal(daemon.run_client(*command.split(), prefix=prefix))
            assert f"the group {GROUP} may use the daemon; ask an administrator" in message
    assert "60002" not in daemon.log


def test_without_the_group_only_root_is_admitted(serve):
    daemon = serve("--socket-group", "no-such-group")
    assert "only root may use" in get_refusal(daemon.run_client("list", prefix=ANN))
    get_stdout(daemon.run_client("list"))


def test_a_socket_that_cannot_be_created_does_not_stop_the_metrics(serve, daemon, tmp_path):
    (file := tmp_path / "file").write_text("kept")
    assert daemon.url
    for path, cause in (
        (daemon.socket, "another process listens there"),
        (file, "another kind of file is there"),
        (file / "socket", "Not a directory"),
        (tmp_path / ("x" * 200), "too long"),
    ):
        with Daemon("--socket", path) as second:
            assert second.scrape().get_value("config_last_reload_successful") == 1
            assert re.search(f"cannot listen on {path} .*{cause}", second.log)
    assert file.read_text() == "kept"
    get_stdout(daemon.run_client("list", prefix=ANN))

    daemon.stop(signal.SIGKILL)
    assert "no daemon answers" in get_refusal(run_bpfstat("list", "--socket", daemon.socket))
    successor = serve("--socket", daemon.socket)
    assert successor.url
    get_stdout(run_bpfstat("list", "--socket", daemon.socket))
    successor.stop()
    assert not daemon.socket.exists()


def test_requests_beyond_the_client_limits_are_refused(daemon, load):
    target = load("work_0")
    for arguments, cause in (
        ("latency -T vfs_read --timeout 100", "times no functions"),
        ("stat -b pinned:/sys/fs/bpf/any", "opens no path"),
        (f"stat -b {target.id} --exclude pinned:/etc/shadow", "opens no path"),
        (f"stat -b {target.id} -e cpu-clock:D", "take counters from others"),
    ):
        assert cause in get_refusal(daemon.run_client(*arguments.split(), prefix=ANN))
    events = tuple(f"software/config=2,name=e{index}/" for index in range(25))
    for query, cause in (
        ({"select": ("all",), "events": events}, "at most 24 events"),
        ({"select": ("all",), "events": ("software/config=2,name=cycles/",)}, "another event's"),
        ({"select": tuple(f"a{n}*" for n in range(257))}, "256 that are not ids"),
        ({"select": ("a" * 513,)}, "over 512 characters"),
        ({"select": ("a" * 500,) * 200}, "over 64 KiB"),
        ({"filters": {"a": "cpu == 0", "b": "cpu == 1"}}, "at most 1 filter"),
        ({"filters": {"a": "cgroup == /../../../etc"}}, "cgroup"),
        ({"scale": (0, 0)}, "cannot read the request"),
    ):
        with Client(daemon) as client, pytest.raises(UserError, match=cause):
            client.add(**query)
    assert "Traceback" not in daemon.log


def test_a_client_can_access_only_its_own_measurements(daemon):
    with Client(daemon) as first:
        handle = first.add(all_programs=True)
        for request in (protocol.TakeSnapshot(handle), protocol.Remove(0)):
            with Client(daemon) as second, pytest.raises(UserError, match="no such measurement"):
                second.call(request)
        first.add()
        with pytest.raises(UserError, match="at most 2 measurements"):
            first.add()


def test_no_reply_contains_a_kernel_address(daemon):
    def find_addresses(value):
        if isinstance(value, dict):
            value = list(value.items())
        if isinstance(value, list | tuple):
            return [address for item in value for address in find_addresses(item)]
        is_address = isinstance(value, int) and not -(1 << 32) < value < 1 << 62
        return [value] if is_address else re.findall("ffff[0-9a-f]{12}", str(value))

    with profiles.run_busy_xdp("xdp_maps"), Client(daemon) as client:
        handle = client.add(all_programs=True, labels=True, maps=True, profile_stacks=1000)
        wait_until(lambda: "htab_map" in str(client.take_snapshot(handle).profile))
        reply = client.send_request(protocol.REQUESTS.encode(protocol.TakeSnapshot(handle)))
    assert b"htab_map" in reply
    assert find_addresses(msgpack.decode(reply.removeprefix(wire.MAGIC))) == []


def test_another_version_is_refused_with_both_versions(daemon):
    checksum = wire.compute_checksum(protocol.Request)
    for client_checksum in (checksum ^ 1, checksum):
        request = wire.MAGIC + msgpack.encode(("0.9", client_checksum, ["Collect"]))
        mismatch = f"this is bpfstat 0.9, and the daemon is bpfstat {__version__}; install the same"
        with Client(daemon) as client, pytest.raises(UserError, match=mismatch):
            client.send_request(request)


@pytest.mark.exclusive  # The threads that run the guests would change their user too.
def test_the_limits_on_clients(daemon, keep):
    def connect_as(uid):
        os.seteuid(uid)
        try:
            return keep(Client(daemon))
        finally:
            os.seteuid(0)

    original_groups, max_per_user = os.getgroups(), server.MAX_CLIENTS_PER_USER
    assert daemon.url
    os.setgroups([daemon.socket.stat().st_gid])
    try:
        clients = [connect_as(60000 + index // max_per_user) for index in range(MAX_CLIENTS)]
        with pytest.raises(UserError, match=f"you have {max_per_user} clients"):
            connect_as(60000).add()
        with pytest.raises(UserError, match=f"its limit of {MAX_CLIENTS} clients"):
            connect_as(61000).add()
        assert all(client.add() for client in clients)
        clients[0].close()
        clients[1].add()  # By this reply the daemon has seen the other client disconnect.
        assert connect_as(61000).add()
    finally:
        os.setgroups(original_groups)


def test_clients_that_stall_or_exceed_the_session_limit_are_disconnected(
    keep, tmp_path, monkeypatch
):
    """The server runs in this process, so that its limits can be short."""
    monkeypatch.setattr(server, "STALL_SECONDS", 0.2)
    monkeypatch.setattr(server, "MAX_HOURS", 3 / 3600)
    engine = keep(LocalEngine(Settings()))
    socket_server = keep(server.SocketServer(engine))
    socket_server.configure(tmp_path / "socket", GROUP, ())
    add_request = frame_message(protocol.REQUESTS.encode(protocol.Add(protocol.Query(), True)))
    clients = {
        sent: keep(socket.socket(socket.AF_UNIX))
        for sent in (b"", add_request + b"\0", add_request)
    }
    for sent, client in clients.items():
        client.connect(str(tmp_path / "socket"))
        client.sendall(sent)
    for expected_count in (2, 0):
        while len(socket_server.measurements) != expected_count:
            engine.wait(socket_server.due_at, socket_server.fds)
            socket_server.run_pending()
    silent, partial, measuring = (client.recv(9999) for client in clients.values())
    assert (b"stalled" in silent, b"stalled" in partial, b"may stay" in measuring) == (True,) * 3


@soak.extended_timeout
def test_misbehaving_clients_affect_neither_scrapes_nor_other_clients(daemon, load, keep):
    target, done, rng = load("work_0"), threading.Event(), random.Random(1)
    valid_client = keep(Client(daemon))
    handle = valid_client.add(all_programs=True)
    add_request = protocol.REQUESTS.encode(protocol.Add(protocol.Query(all_programs=True), True))

    def send_requests(reads_replies):
        with Client(daemon) as client, suppress(UserError, OSError):
            request = protocol.REQUESTS.encode(protocol.TakeSnapshot(client.add(all_programs=True)))
            client.stream.settimeout(1)
            while not done.is_set():
                client.send_request(request) if reads_replies else client.stream.sendall(
                    frame_message(request) * 1000
                )

    def send_malformed_requests(rounds):
        for _ in rounds:
            corrupted = bytearray(add_request)
            corrupted[rng.randrange(len(add_request))] = rng.randrange(256)
            random_bytes, truncated = (
                rng.randbytes(40),
                frame_message(add_request)[: rng.randrange(len(add_request))],
            )
            with Client(daemon) as client, suppress(OSError):
                client.stream.sendall(
                    rng.choice(
                        [
                            random_bytes,
                            frame_message(random_bytes),
                            frame_message(corrupted),
                            truncated,
                        ]
                    )
                )
                client.stream.shutdown(socket.SHUT_WR)
                while client.stream.recv(9999):
                    pass

    def measure_usage():
        valid_client.take_snapshot(handle)
        pid = daemon.process.pid
        return soak.count_descriptors(pid), int(read_process_status(pid)["VmRSS"].split()[0])

    send_malformed_requests(range(50))
    fd_count, rss_kib = measure_usage()
    keep(Client(daemon)).stream.sendall(b"\0\0")
    threads = [
        threading.Thread(target=send_requests, args=(reads_replies,))
        for reads_replies in (True, False)
    ]
    for thread in threads:
        thread.start()
    try:
        for round_index in soak.iter_rounds(5, 500):
            send_malformed_requests(range(40))
            target.run(7)
            [row] = (
                row
                for row in valid_client.take_snapshot(handle).rows
                if row.identity.id == target.id
            )
            scraped = daemon.scrape().get_value("program_runs_total", prog_id=target.id)
            assert row.counters[RUNS] == scraped == 7 * (round_index + 1)
    finally:
        done.set()
        for thread in threads:
            thread.join()
    wait_until(lambda: measure_usage()[0] <= fd_count + 1)
    assert measure_usage()[1] < rss_kib + 4096
    assert "Traceback" not in daemon.log


def test_a_client_is_notified_when_the_daemon_stops(daemon, load):
    target = load("work_0")
    assert daemon.url
    flags = f"stat --socket {daemon.socket} -b {target.id} -e runs -I 100"
    with subprocess.Popen([*BPFSTAT, *flags.split()], stderr=subprocess.PIPE, text=True) as client:
        next(line for line in client.stderr if "runs" in line and not line.startswith("bpfstat"))
        daemon.stop()
        assert "the daemon has stopped" in client.stderr.read()
    assert client.returncode == 1


def test_at_a_high_run_rate_a_short_count_is_correct_or_absent(serve, load, keep):
    """The daemon's statistics are then enabled only in windows, which most intervals miss."""
    quiet, daemon = keep(load_without_btf("quiet")), serve()
    keep(Traffic(load("work_1000"))), keep(Traffic(quiet, batch=20, period=0.002))
    labels = {"prog_id": quiet.id, "event": "runs"}
    wait_until(lambda: daemon.scrape().get_value("program_coverage_ratio", **labels) < 0.5)
    result = daemon.run_client(
        "stat", "-b", "quiet", "-e", "runs", "-j", "-I", 100, "--interval-count", 20
    )
    runs = CommandResult(0, "", result.stderr).get_values("runs")
    assert runs.count("<not counted>") > 15, runs
    assert "too few counting windows; measure for longer" in result.stderr
