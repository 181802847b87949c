"""`bpfstat top`, as users run it."""

import http.server
import itertools
import json
import os
import shlex
import signal
import socket
import subprocess
import termios
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import bcrypt
import pytest

from bpfstat.ipc import wire
from tests.support.daemon import BPFSTAT, run_bpfstat, wait_until
from tests.support.targets import Chain, run_shell
from tests.support.terminal import Terminal
from tests.support.traffic import Traffic
from tests.support.users import NOBODY, run_bpfstat_as

TOP = shlex.join([*BPFSTAT, "top", "-I", "200"])


def parse_frames(result):
    assert result.returncode == 0, result.stderr
    lines = result.stdout.splitlines()
    return [{program["id"]: program for program in json.loads(line)["programs"]} for line in lines]


@contextmanager
def serve_response(status, body):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()


def test_a_daemon_is_read_without_privileges_or_libbpf_and_matches_local_output(load, keep, serve):
    idle, chain = load("work_0"), keep(Chain())
    keep(Traffic(chain.entry, batch=500, pause=0.002))
    daemon = serve("--budget", 100)
    flags = "top", "--json", "-n", 2, "-I", 400
    local = parse_frames(run_bpfstat(*flags, "--budget", 100))
    remote = parse_frames(run_bpfstat_as(NOBODY, *flags, "--url", daemon.url, libbpf=False))

    for _, programs in (local, remote):
        entry, callee = programs[chain.entry.id], programs[chain.callee.id]
        assert entry["runs_per_second"] > 0 and entry["ns_per_run"] > 0
        assert callee["cpu_percent"] > 0
        assert (callee["runs_per_second"], callee["ns_per_run"]) == (None, None)
        assert "tail_call:chain_entry" in callee["attached_to"]
        assert (programs[idle.id]["runs_per_second"], programs[idle.id]["ns_per_run"]) == (0, None)


def test_a_daemon_is_read_through_tls_a_client_certificate_and_a_password(serve, tmp_path):
    run_shell(
        f"cd {tmp_path} && openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes "
        "-subj /CN=test -addext subjectAltName=IP:127.0.0.1 -keyout key -out cert"
    )
    cert, key, web = (str(tmp_path / name) for name in ("cert", "key", "web.yml"))
    tls = {"cert_file": cert, "key_file": key, "client_ca_file": cert}
    config = {
        "tls_server_config": tls | {"client_auth_type": "RequireAndVerifyClientCert"},
        "basic_auth_users": {"me": bcrypt.hashpw(b"secret", bcrypt.gensalt(4)).decode()},
    }
    Path(web).write_text(json.dumps(config))
    url = serve("--web.config.file", web).url.replace("//", "//me@")

    def run_top(password, *flags):
        environment = os.environ | {"BPFSTAT_PASSWORD": password}
        return run_bpfstat(
            "top", "--json", "-n", 1, "-I", 200, "--url", url, *flags, env=environment
        )

    files = "--cacert", cert, "--cert", cert, "--key", key
    assert len(parse_frames(run_top("secret", *files))) == 1
    assert "HTTP status 401" in run_top("wrong", *files).stderr
    assert "CERTIFICATE_VERIFY_FAILED" in run_top("secret", *files[2:]).stderr


def test_a_pipe_gets_plain_text_and_may_close(load):
    target = load("work_0")
    result = subprocess.run(f"{TOP} --search work_0 | head -n 9", shell=True, capture_output=True)
    assert (result.stderr, b"\x1b" in result.stdout) == (b"", False)
    assert [str(target.id), "work_0"] in [
        line.split()[:2] for line in result.stdout.decode().split("\n")
    ]


def test_a_terminal_sorts_searches_resizes_and_is_restored(load, keep):
    keep(Traffic(load("work_1000"), pause=0.002))
    load("work_0")
    terminal = keep(Terminal(TOP))
    terminal.wait_until("CPU% RUNS/S NS/RUN", "HISTORY", "▆")
    terminal.press_keys("/", "work_", "Enter", "p")
    terminal.wait_until("Search: work_  (", "work_0: sched_cls")
    terminal.press_keys("p")
    terminal.wait_until("work_1000: sched_cls")
    terminal.run_tmux("resize-window", "-x", 30, "-y", 12)
    terminal.wait_until("probed…")
    terminal.run_tmux("resize-window", "-x", 200, "-y", 40)
    terminal.wait_until("TYPE", "METHOD")
    terminal.press_keys("?")
    terminal.wait_until("below resolution")
    terminal.press_keys("x", "q")
    assert "HISTORY" not in terminal.wait_until("status 0", " icanon", " echo ")


def test_top_survives_a_zero_size_terminal(serve, keep):
    master, slave = (keep(os.fdopen(fd, "r+b", buffering=0)) for fd in os.openpty())
    termios.tcsetwinsize(master, (0, 0))
    command = [*shlex.split(TOP), "-n", "5", "--url", serve().url]
    streams = {"stdin": slave, "stdout": slave, "stderr": subprocess.PIPE}
    top = keep(subprocess.Popen(command, **streams, env=os.environ | {"TERM": "xterm"}))
    slave.close()
    sizes = itertools.cycle([(0, 0), (1, 1), (0, 80), (24, 0), (24, 80)])
    with suppress(OSError):  # Reading fails once top has exited.
        while master.read(1 << 16):
            if not termios.tcgetattr(master)[3] & termios.ICANON:  # top has set the terminal up.
                termios.tcsetwinsize(master, next(sizes))
                top.send_signal(signal.SIGWINCH)
                time.sleep(0.05)
    assert (top.stderr.read(), top.wait()) == (b"", 0)


def test_piped_output_survives_a_restart_of_the_daemon(serve, keep, tmp_path):
    daemon, output = serve(), tmp_path / "output"
    url, file = daemon.url, keep(output.open("w"))
    command = [*shlex.split(TOP), "--json", "--url", url]
    top = keep(subprocess.Popen(command, stdout=file, stderr=file))
    try:
        wait_until(output.read_text)
        daemon.stop()
        wait_until(lambda: "retrying: cannot read" in output.read_text())
        serve("--web.listen-address", url.removeprefix("http://"))
        wait_until(lambda: '"programs"' in output.read_text().partition("retrying")[2])
    finally:
        top.terminate()
    assert top.wait() == 0


def test_a_terminal_clears_the_values_of_a_stopped_daemon(load, keep, serve):
    load("work_0")
    daemon = serve()
    terminal = keep(Terminal(f"{TOP} --search work_0 --url {daemon.url}"))
    terminal.wait_until("work_0: sched_cls")
    daemon.stop()
    assert "sched_cls" not in terminal.wait_until("cannot read 127.0.0.1")
    terminal.press_keys("C-c")
    terminal.wait_until("status 0")


def test_an_open_profile_survives_the_exit_of_the_daemon(load, keep, serve):
    target, daemon = load("work_0"), serve()
    assert daemon.url  # This waits until the daemon is ready.
    terminal = keep(Terminal(f"{TOP} --search 'work_0 {target.id}' --socket {daemon.socket}"))
    terminal.wait_until("work_0: sched_cls")
    terminal.press_keys("Enter")
    terminal.wait_until("samples in BPF programs")
    daemon.stop()
    terminal.wait_until("the daemon", "Esc back")
    terminal.press_keys("Enter")
    terminal.wait_until("the daemon", "Esc clears")
    terminal.press_keys("q")
    terminal.wait_until("status 0")


@pytest.mark.parametrize(
    ("status", "body", "message"),
    [
        (200, b"<html>\xff</html>", "not from bpfstat"),
        (200, b"node_load1 0.5\n", "not from bpfstat"),
        (200, b'# HELP\nbpfstat_build_info{version="0.0.9"} 1.0\n', "not from bpfstat"),
        (200, wire.MAGIC + b"\x93", "truncated or damaged"),
        (401, b"", "BPFSTAT_PASSWORD"),
        (404, b"", "check the path"),
    ],
)
def test_an_invalid_response_is_explained(status, body, message):
    with serve_response(status, body) as address:
        result = run_bpfstat("top", "-n", 1, "-I", 200, "--url", f"me:secret@{address}")
    assert (result.returncode, result.stdout) == (1, "")
    assert message in result.stderr and "secret" not in result.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--url {}", "check that `bpfstat serve` listens"),
        ("--url ftp://{}", "not an address"),
        ("--url {}99999", "not an address"),
        ("--url {} -b all", "give -b to the daemon"),
        ("--url {} --cacert /dev/null", "give PEM files"),
        ("-e cycles", "select programs with -b"),
    ],
)
def test_an_invalid_command_line_is_explained(flags, message):
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        result = run_bpfstat(
            "top", *flags.format(f"127.0.0.1:{bound_socket.getsockname()[1]}").split()
        )
    assert result.returncode == 1
    assert message in result.stderr and "Traceback" not in result.stderr
