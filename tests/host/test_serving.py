"""The daemon's server, its reloads and its signals."""

import gzip
import http.client
import json
import os
import re
import resource
import signal
import socket
import subprocess
import time
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from prometheus_client.openmetrics.parser import text_string_to_metric_families

from bpfstat.cli.main import build_parser
from bpfstat.cli.serve import run
from bpfstat.engine.engine import Engine
from bpfstat.ipc import wire
from bpfstat.limits import get_max_connections
from tests.support.daemon import Scrape, get_cpu_seconds, run_bpfstat, wait_until
from tests.support.targets import load_without_btf
from tests.support.traffic import Traffic
from tests.support.web import (
    build_auth_header,
    build_tls_section,
    build_users_section,
    connect,
    create_client_context,
    fetch,
    send_request,
)

RELOADED, RELOADED_AT = (
    "config_last_reload_successful",
    "config_last_reload_success_timestamp_seconds",
)


@pytest.fixture
def config_file(tmp_path):
    return tmp_path / "settings.yml"


def test_formats_and_endpoints(serve, load):
    target, daemon = load("work_0"), serve("--web.telemetry-path", "/m")
    url = daemon.url
    target.run(101)
    headers = {"Accept": "application/openmetrics-text;version=1.0.0", "Accept-Encoding": "gzip"}
    response = fetch(url, "/m", headers)
    assert response.headers["Content-Type"].startswith("application/openmetrics-text")
    assert response.headers["Content-Encoding"] == "gzip"
    families = text_string_to_metric_families(gzip.decompress(response.body).decode())
    assert {"bpfstat_program_runs", "process_open_fds"} <= {family.name for family in families}

    names = {"bpfstat_program_runs_total", "process_open_fds", f"bpfstat_{RELOADED}"}
    filtered = Scrape(
        fetch(url, "/m?" + "&".join(f"name[]={name}" for name in names)).body.decode()
    )
    assert {sample.name for sample in filtered.samples} == names
    assert filtered.get_value("program_runs_total", prog_id=target.id) == 101

    response = fetch(url, "/m", {"Accept": wire.MEDIA_TYPE})
    assert response.headers["Content-Type"] == wire.MEDIA_TYPE
    assert target.id in [row.identity.id for row in wire.SNAPSHOTS.decode(response.body).rows]

    assert b'href="./m"' in fetch(url, "/").body
    statuses = {"/-/healthy": 200, "/-/ready": 200, "/metrics": 404, "/m?name[]=%ff": 400}
    assert {path: fetch(url, path).status for path in statuses} == statuses
    assert fetch(url, "/m", method="POST").status == 405
    with connect(url) as connection:
        assert int(send_request(connection, "/m", method="HEAD").headers["Content-Length"]) > 0
        assert send_request(connection, "/-/ready").body == b"ready\n"
    assert "Traceback" not in daemon.log


def test_routes_follow_a_reload_on_an_open_connection(serve, config_file):
    config_file.write_text("web: {telemetry_path: /a.b}")
    daemon = serve("--config", config_file)
    with connect(daemon.url) as connection:
        assert send_request(connection, "/a.b").status == 200
        assert send_request(connection, "/axb").body == b"404 Not Found\n"
        assert b"--web.enable-pprof" in send_request(connection, "/debug/pprof/profile").body
        for path in ("/", "/debug/pprof/profile"):
            config_file.write_text(f"web: {{telemetry_path: {path}}}")
            daemon.reload()
            assert send_request(connection, path).body.startswith(b"# HELP")
            assert send_request(connection, "/a.b").status == 404


def test_several_addresses(serve):
    daemon = serve("--web.listen-address", "[::1]:0", "--web.listen-address", "127.0.0.2:0")
    wait_until(lambda: daemon.log.count("serving") == 3)
    urls = re.findall(r"serving (\S+)", daemon.log)
    assert [urlsplit(url).hostname for url in urls] == ["127.0.0.1", "::1", "127.0.0.2"]
    assert [fetch(url).status for url in urls] == [200] * 3


def test_passwords_and_headers(serve, config_file):
    headers = "http_server_config: {http2: false, headers: {X-Frame-Options: deny}}\n"
    config_file.write_text(build_users_section("ann", "pä:ss") + headers)
    daemon = serve("--web.config.file", config_file)
    url, valid_auth = daemon.url, build_auth_header("ann", "pä:ss")
    assert fetch(url, headers=valid_auth).headers["X-Frame-Options"] == "deny"
    assert fetch(url, headers=valid_auth).status == 200
    malformed = [{"Authorization": text} for text in ("Basic", "Basic é", "Basic a", "Bearer YTpi")]
    for invalid_auth in (
        {},
        build_auth_header("ann", "x" * 99),
        build_auth_header("ann", "\0"),
        build_auth_header("bob", "pä:ss"),
        *malformed,
    ):
        response = fetch(url, "/", invalid_auth)
        assert (response.status, response.headers["WWW-Authenticate"][:5]) == (401, "Basic")
    config_file.write_text(build_users_section("ann", "new"))
    daemon.reload()
    assert [
        fetch(url, headers=credentials).status
        for credentials in (valid_auth, build_auth_header("ann", "new"))
    ] == [401, 200]
    config_file.write_text("")
    assert "would switch off passwords" in daemon.reload()
    assert fetch(url).status == 401


def test_tls_and_client_certificates(serve, pki, config_file):
    config_file.write_text(build_tls_section(pki))
    daemon = serve("--web.config.file", config_file)
    url = daemon.url
    assert url.startswith("https://")
    with pytest.raises((OSError, http.client.HTTPException)):
        fetch(url)
    client_auth = {
        "client_auth_type": "RequireAndVerifyClientCert",
        "client_ca_file": f"{pki}/client.crt",
    }
    with connect(url, create_client_context(pki)) as old_connection:
        assert send_request(old_connection).status == 200
        config_file.write_text(build_tls_section(pki, "renewed", **client_auth))
        daemon.reload()
        with pytest.raises(OSError):
            send_request(old_connection)
    for client in (None, "stranger"):
        with pytest.raises(OSError):
            fetch(url, tls=create_client_context(pki, "renewed", client))
    trusted_context = create_client_context(pki, "renewed", "client")
    assert fetch(url, tls=trusted_context).status == 200
    for name, status in (("other", 403), ("client", 200)):
        config_file.write_text(
            build_tls_section(pki, "renewed", **client_auth, client_allowed_sans=[name])
        )
        daemon.reload()
        assert fetch(url, tls=trusted_context).status == status

    config_file.write_text(build_tls_section(pki, key_file=f"{pki}/client.key"))
    assert "its own key" in daemon.reload()
    assert fetch(url, tls=trusted_context).status == 200
    assert "Traceback" not in daemon.log


def test_prometheus_scrapes_with_a_certificate_and_a_password(
    serve, keep, pki, config_file, tmp_path
):
    client_auth = build_tls_section(
        pki, client_auth_type="RequireAndVerifyClientCert", client_ca_file=f"{pki}/client.crt"
    )
    config_file.write_text(client_auth + build_users_section("ann", "secret"))
    subprocess.run(["promtool", "check", "web-config", config_file], check=True)
    files = {"ca_file": "server.crt", "cert_file": "client.crt", "key_file": "client.key"}
    job = {
        "job_name": "bpfstat",
        "scheme": "https",
        "scrape_interval": "1s",
        "tls_config": {key: str(pki / name) for key, name in files.items()},
        "basic_auth": {"username": "ann", "password": "secret"},
        "static_configs": [
            {"targets": [urlsplit(serve("--web.config.file", config_file).url).netloc]}
        ],
    }
    (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))
    log = tmp_path / "log"
    command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"]
    command += ["--web.listen-address=127.0.0.1:0"]
    server = keep(subprocess.Popen(command, cwd=tmp_path, stderr=keep(log.open("w"))))
    try:
        address = wait_until(lambda: re.search(r'"Listening on" address=(\S+)', log.read_text()))[1]
        query = f"/api/v1/query?query=bpfstat_{RELOADED}"
        wait_until(lambda: b'"job":"bpfstat"' in fetch(f"http://{address}", query).body)
    finally:
        server.terminate()


def test_a_client_ca_without_client_auth_type_is_refused(pki, config_file):
    config_file.write_text(build_tls_section(pki, client_ca_file=f"{pki}/client.crt"))
    result = run_bpfstat("serve", "--web.config.file", config_file, "--check-config")
    assert (result.returncode, "add client_auth_type" in result.stderr) == (1, True)


@pytest.mark.parametrize("secure", [False, True])
def test_idle_and_slow_clients_do_not_block_scrapes(secure, serve, keep, pki, config_file):
    _, max_fds = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_fds, max_fds))
    for index in range(600):  # so that a response does not fit in the sockets' buffers
        keep(load_without_btf(f"filler_{index}"))
    config_file.write_text(build_tls_section(pki) if secure else "")
    daemon, tls = serve("--web.config.file", config_file), secure and create_client_context(pki)
    address, proc_directory = (
        ("127.0.0.1", urlsplit(daemon.url).port),
        Path(f"/proc/{daemon.exporter_pid}"),
    )

    def fetch_scrape():
        return Scrape(fetch(daemon.url, tls=tls).body.decode())

    before = fetch_scrape()
    for index in range(2 * get_max_connections()):
        client = keep(socket.socket())
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        client.connect(address)
        # Idle, or stalled in the handshake or the headers, or not reading the response.
        if request := (b"", b"", b"GET /metr", b"GET /metrics HTTP/1.0\r\n\r\n")[index % 4]:
            if tls:
                client = keep(tls.wrap_socket(client, server_hostname=address[0]))
            client.sendall(request)
    after = fetch_scrape()
    assert len(after.text) > 300_000
    assert (
        after.get_value("process_open_fds")
        <= before.get_value("process_open_fds") + get_max_connections()
    )
    memory = "process_resident_memory_bytes"
    assert after.get_value(memory) < before.get_value(memory) + (32 << 20)
    assert len(os.listdir(proc_directory / "task")) <= 4
    assert fetch(daemon.url, "/-/healthy", tls=tls).status == 200
    assert daemon.stop() == 0
    assert "Traceback" not in daemon.log


def test_idle_connections_leave_descriptors_for_measuring(serve, keep, load):
    daemon = serve(prefix=("prlimit", "--nofile=256:256"))
    before = daemon.scrape().get_value("process_open_fds")
    for _ in range(250):
        keep(socket.create_connection(("127.0.0.1", urlsplit(daemon.url).port)))
    target = load("work_0")
    daemon.scrape()
    target.run(101)
    after = daemon.scrape()
    assert after.get_value("program_runs_total", prog_id=target.id) == 101
    assert after.get_value("process_max_fds") == 256
    assert before + 50 < after.get_value("process_open_fds") < before + 70
    assert daemon.stop() == 0
    assert "Traceback" not in daemon.log


def test_accept_without_a_free_descriptor_backs_off_and_logs_once(serve, keep):
    daemon, client = serve(), keep(socket.socket())
    url, pid = daemon.url, daemon.exporter_pid
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)

    def set_fd_limit(max_fds):
        """Root needs CAP_SYS_RESOURCE for another user's process, and containers lack it."""
        ids = ("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups")
        subprocess.run([*ids, "prlimit", f"--pid={pid}", f"--nofile={max_fds}:"], check=True)

    with connect(url) as idle:
        assert send_request(idle, "/-/healthy").status == 200
        set_fd_limit(3)
        client.connect(("127.0.0.1", urlsplit(url).port))
        client.sendall(b"GET /-/healthy HTTP/1.0\r\n\r\n")
        assert idle.sock.recv(1) == b""  # Its descriptor is closed first.
        cpu_seconds_before = get_cpu_seconds(pid)
        time.sleep(0.5)
        assert get_cpu_seconds(pid) - cpu_seconds_before < 0.05
        set_fd_limit(limits[0])
    assert b" 200 OK" in client.recv(99)
    assert daemon.log.count("cannot accept connections (Too many open files); retrying") == 1


def test_the_landing_page_shows_current_rates_and_does_not_delay_a_stop(serve, keep, load):
    target, daemon = load("work_1000"), serve("--budget", 100)

    def read_run_rate():
        page = fetch(daemon.url, "/").body.decode()
        return re.search(rf'>{target.id}\s(?:<td.*\s){{2}}<td class="number">(\S+)', page)[1]

    daemon.scrape()
    with Traffic(target, batch=100, pause=0.01):
        assert re.fullmatch(r"[1-9][\d.]+k?", read_run_rate())
    daemon.scrape()
    assert read_run_rate() == "0"
    keep(connect(daemon.url)).request("GET", "/")
    daemon.scrape()
    assert daemon.stop() == 0
    assert "Traceback" not in daemon.log


def test_reloads_keep_counters_and_survive_bad_files(serve, load, config_file):
    config_file.write_text("budget: 100\nselect: not_loaded\n")
    target, daemon = load("work_0"), serve("--config", config_file)
    first = daemon.scrape()
    target.run(101)
    config_file.write_text("budget: 50\nselect: [not_loaded, nor_this]\nlog.format: json\n")
    lines = [json.loads(line) for line in daemon.reload().splitlines()]
    assert [(line["level"], line["msg"]) for line in lines] == [
        ("WARN", "the selector nor_this matches no program yet"),
        ("INFO", "reloaded the configuration"),
    ]
    assert daemon.log.count("not_loaded matches no program") == 1
    second = daemon.scrape()
    assert (second.get_value("budget_ratio"), second.get_value(RELOADED)) == (0.5, 1)
    assert second.get_value(RELOADED_AT) > first.get_value(RELOADED_AT)

    config_file.write_text("budget: 7\ninterval: soon\n")
    assert f"{config_file}:2: interval" in daemon.reload()
    target.run(2)
    third = daemon.scrape()
    assert (third.get_value("budget_ratio"), third.get_value(RELOADED)) == (0.5, 0)
    assert third.get_value(RELOADED_AT) == second.get_value(RELOADED_AT)
    assert third.get_value("program_runs_total", prog_id=target.id) == 103

    config_file.write_text("log.format: logfmt")
    assert re.fullmatch(r'time=\S+Z level=INFO msg="reloaded the configuration"\n', daemon.reload())
    assert daemon.scrape().get_value(RELOADED) == 1


def test_a_reload_survives_an_engine_error_and_reports_a_changed_address(
    config_file, monkeypatch, capfd
):
    """This runs in the test's process, since nothing outside it makes the engine fail on demand."""

    def write_config(port, path):
        config_file.write_text(
            f"web: {{listen_address: '127.0.0.1:{port}', telemetry_path: {path}}}"
        )

    def raise_os_error(*_):
        raise OSError("no free descriptor")

    def wait_for_log(pattern):
        """Yield no signal, so that the loop runs, until the log matches `pattern`."""
        log, deadline = "", time.monotonic() + 30
        while not (match := re.search(pattern, log := log + capfd.readouterr().err)):
            assert time.monotonic() < deadline, log
            yield None
        return match

    def run_steps():
        url = (yield from wait_for_log(r"serving (\S+)"))[1]
        write_config(1, "/new")
        with monkeypatch.context() as patch:
            patch.setattr(Engine, "change", raise_os_error)
            yield signal.SIGHUP
        yield from wait_for_log("the old settings stay: no free descriptor")
        assert Scrape(fetch(url, "/old").body.decode()).get_value(RELOADED) == 0
        yield signal.SIGHUP
        yield from wait_for_log(r"(?s)restart to use 127.0.0.1:1\n.*reloaded")
        assert fetch(url, "/new").status == 200
        yield signal.SIGTERM

    def run_next_step(*_):
        if signal_number := next(steps):
            signal.raise_signal(signal_number)
        return []

    write_config(0, "/old")
    steps = run_steps()
    monkeypatch.setattr(Engine, "wait", run_next_step)
    monkeypatch.setattr("logging.root.handlers", [])
    assert (
        run(build_parser().parse_args(["serve", "--config", str(config_file), "--socket", "none"]))
        == 0
    )
    assert next(steps, None) is None


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_while_starting(signal_number, serve, config_file):
    os.mkfifo(config_file)
    daemon = serve("--config", config_file)
    with config_file.open("w"):  # returns when the daemon has begun to read
        daemon.process.send_signal(signal.SIGHUP)
        assert daemon.stop(signal_number) == 0
    assert daemon.log == ""


def test_yaml_is_not_imported_without_files(serve):
    daemon = serve(env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    daemon.scrape()
    imported = set(re.findall(r"(?m)\| +(\w+)$", daemon.log))
    assert imported & {"tornado", "yaml"} == {"tornado"}
