"""The collector has the capabilities, the exporter has the network, and each survives faults."""

import os
import re
import signal
import socket
import time
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.support.daemon import read_process_status, run_bpfstat, wait_until
from tests.support.web import (
    build_auth_header,
    build_tls_section,
    build_users_section,
    connect,
    create_client_context,
    fetch,
    send_request,
)


def find_network_sockets(pid):
    tables = (Path(f"/proc/net/{kind}{v}") for kind in ("tcp", "udp", "raw") for v in ("", "6"))
    inodes = {line.split()[9] for table in tables for line in table.read_text().splitlines()[1:]}
    links = {os.readlink(fd) for fd in Path(f"/proc/{pid}/fd").iterdir() if fd.exists()}
    return links & {f"socket:[{inode}]" for inode in inodes}


def assert_no_capabilities(pid):
    for task in os.listdir(f"/proc/{pid}/task"):
        status = read_process_status(f"{pid}/task/{task}")
        assert {int(status[f"Cap{kind}"], 16) for kind in ("Inh", "Prm", "Eff", "Amb")} == {0}
        assert status["NoNewPrivs"] == "1"


def has_exited(pid):
    """The main thread is a zombie before the other threads have closed the descriptors."""
    try:
        status = read_process_status(pid)
    except FileNotFoundError, ProcessLookupError:
        return True
    return status["State"].startswith("Z") and status["Threads"] == "1"


def test_the_exporter_has_the_network_and_nothing_else(serve):
    daemon = serve(env=os.environ | {"ROOTS_SECRET": "1"})
    daemon.scrape()
    pid = daemon.exporter_pid
    assert (bool(find_network_sockets(pid)), find_network_sockets(daemon.process.pid)) == (
        True,
        set(),
    )
    assert_no_capabilities(pid)
    status = read_process_status(pid)
    assert {*status["Uid"].split(), *status["Gid"].split()} == {"65534"}
    assert (status["Groups"], int(status["CapBnd"], 16)) == ("", 0)
    kinds = {os.readlink(fd).partition(":")[2] for fd in Path(f"/proc/{pid}/fd").iterdir()}
    assert not [kind for kind in kinds if "bpf" in kind or "perf_event" in kind]
    assert not re.search("libbpf|numpy", Path(f"/proc/{pid}/maps").read_text())
    assert b"ROOTS_SECRET" not in Path(f"/proc/{pid}/environ").read_bytes()


def test_without_cap_setuid_the_exporter_still_drops_its_capabilities(serve):
    daemon = serve(prefix=("setpriv", "--bounding-set=-setuid,-setgid,-setpcap"))
    daemon.scrape()
    assert_no_capabilities(daemon.exporter_pid)
    assert "grant SETUID and SETGID" in daemon.log


def test_an_exporter_that_cannot_drop_its_capabilities_serves_nothing():
    strace = ("strace", "-f", "-o", "/dev/null", "-e", "inject=capset:error=EPERM")
    result = run_bpfstat("serve", "--web.listen-address", "127.0.0.1:0", prefix=strace)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "allow the system calls capset" in result.stderr


def test_the_exporter_imports_nothing_after_it_drops_privileges(serve, pki, tmp_path):
    """Its user may be unable to read the installation."""
    (file := tmp_path / "web.yml").write_text(
        build_tls_section(pki) + build_users_section("ann", "secret")
    )
    flags = "--web.config.file", file, "--web.enable-pprof", "--log.format", "json"
    daemon = serve(
        *flags, "--log.level", "debug", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    )
    media_types = ("text/plain", "application/openmetrics-text", "application/vnd.bpfstat.snapshot")
    with connect(daemon.url, create_client_context(pki)) as connection:
        for path in ("/", "/-/ready", "/metrics", "/debug/pprof/profile?seconds=1", "/none"):
            for accept in media_types if path == "/metrics" else media_types[:1]:
                headers = build_auth_header("ann", "secret") | {
                    "Accept": accept,
                    "Accept-Encoding": "gzip",
                }
                assert send_request(connection, path, headers).status == (
                    404 if path == "/none" else 200
                )
        assert send_request(connection, "/").status == 401
    with socket.create_connection(("127.0.0.1", urlsplit(daemon.url).port)) as plain:
        plain.sendall(b"not TLS\r\n\r\n")
        wait_until(lambda: "SSL Error" in daemon.log)
    late_imports = re.findall(r"import time.* (\S+)", daemon.log.partition("serving https")[2])
    assert [
        name for name in late_imports if not name.startswith("numpy")
    ] == []  # NumPy: the collector


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_exporter_is_restarted_on_its_port_and_no_counter_decreases(
    signal_number, serve, load
):
    target, daemon = load("work_0"), serve("--budget", 100)
    daemon.scrape()
    target.run(100)
    before, first_pid = daemon.scrape(), daemon.exporter_pid
    os.kill(first_pid, signal_number)
    target.run(1)

    def is_restarted():
        try:
            return daemon.exporter_pid != first_pid and fetch(daemon.url, "/-/ready").status == 200
        except OSError:
            return False

    wait_until(is_restarted, 60)
    after = daemon.scrape()
    assert after.get_value("program_runs_total", prog_id=target.id) == 101
    assert not after.find_decreased_since(before)
    assert after.get_value("process_start_time_seconds") == before.get_value(
        "process_start_time_seconds"
    )
    assert f"it ended with signal {signal_number.value}" in daemon.log
    assert_no_capabilities(daemon.exporter_pid)


@pytest.mark.parametrize("settings", ["budget: 50", "budget: invalid"])
def test_a_reload_does_not_block_on_a_stopped_exporter(settings, serve, keep, tmp_path):
    systemd = keep(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
    systemd.bind(address := str(tmp_path / "notify"))
    systemd.settimeout(60)
    (file := tmp_path / "settings.yml").write_text("budget: 100")
    variables = {"NOTIFY_SOCKET": address, "WATCHDOG_USEC": "400000"}
    daemon = serve("--config", file, env=os.environ | variables)

    def receive_until(prefix):
        while not systemd.recv(4096).startswith(prefix):
            pass

    receive_until(b"READY=1")
    os.kill(exporter_pid := daemon.exporter_pid, signal.SIGSTOP)
    file.write_text(settings)
    daemon.process.send_signal(signal.SIGHUP)
    receive_until(b"RELOADING=1")
    started_at = time.monotonic()
    assert [systemd.recv(4096) for _ in range(5)] == [b"WATCHDOG=1"] * 5
    assert time.monotonic() - started_at < 5
    assert "reload" not in daemon.log
    os.kill(exporter_pid, signal.SIGCONT)
    receive_until(b"READY=1")
    assert ("cannot reload" if "invalid" in settings else "reloaded") in daemon.log


def test_scrapes_fail_once_the_collector_is_killed(serve):
    daemon = serve()
    with connect(url := daemon.url) as connection:
        assert send_request(connection).status == 200
        exporter = daemon.exporter_pid
        daemon.stop(signal.SIGKILL)
        with pytest.raises(OSError):
            send_request(connection)
    wait_until(lambda: has_exited(exporter))
    with pytest.raises(ConnectionRefusedError):
        fetch(url)


def test_a_key_that_only_root_can_read_and_health_without_tls(serve, pki, tmp_path):
    assert (pki / "server.key").stat().st_mode & 0o077 == 0
    (file := tmp_path / "web.yml").write_text(
        build_tls_section(pki) + build_users_section("ann", "secret")
    )
    daemon = serve("--web.config.file", file, "--web.health-address", "127.0.0.1:0")
    url, health = daemon.url, re.search(r"answering (http://[^/]+)", daemon.log)[1]
    wait_until(lambda: fetch(health, "/-/ready").status == 200)
    statuses = {"/-/healthy": 200, "/metrics": 404, "/": 404, "/debug/pprof/profile": 404}
    assert {path: fetch(health, path).status for path in statuses} == statuses
    assert fetch(url, "/-/healthy", tls=create_client_context(pki)).status == 401

    file.write_text(build_tls_section(pki, "renewed") + build_users_section("ann", "secret"))
    daemon.reload()
    file.unlink()  # A new exporter gets the collector's copy of the file.
    os.kill(daemon.exporter_pid, signal.SIGKILL)

    def try_scrape():
        try:
            return fetch(
                url,
                "/metrics",
                build_auth_header("ann", "secret"),
                tls=create_client_context(pki, "renewed"),
            )
        except OSError:
            return None

    wait_until(lambda: (response := try_scrape()) and response.status == 200, 60)
    assert fetch(health, "/-/healthy").status == 200
