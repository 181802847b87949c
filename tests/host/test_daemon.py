"""`bpfstat serve` and `bpfstat list` on the host's kernel, with or without probe support."""

import json
import os
import signal
import socket
import subprocess
import sys
import urllib.parse
import urllib.request
from contextlib import suppress

import pytest

from bpfskel import loaded
from tests.support.daemon import BPFSTAT, run_bpfstat, wait_until
from tests.support.targets import Chain, is_loaded, load_without_btf, spawn_python


def get_error_message(result):
    assert result.returncode == 1
    assert result.stderr.startswith("bpfstat: ")
    assert result.stderr.count("\n") == 1, result.stderr
    return result.stderr


def test_prometheus_scrapes_exact_runs(load, serve, keep, tmp_path):
    target = load("work_1000")
    daemon = serve("-b", target.id)
    address = daemon.url.removeprefix("http://")
    target.run(1234)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    config = tmp_path / "prometheus.yml"
    job = {"job_name": "b", "scrape_interval": "1s", "static_configs": [{"targets": [address]}]}
    config.write_text(json.dumps({"scrape_configs": [job]}))
    command = ["prometheus", f"--config.file={config}", f"--storage.tsdb.path={tmp_path}/data"]
    server = keep(subprocess.Popen([*command, f"--web.listen-address=127.0.0.1:{port}"]))

    def query_series():
        query = urllib.parse.quote(f'bpfstat_program_runs_total{{prog_id="{target.id}"}}')
        try:
            with urllib.request.urlopen(
                f"http://127.0.0.1:{port}/api/v1/query?query={query}"
            ) as reply:
                return json.load(reply)["data"]["result"]
        except OSError:
            return None

    try:
        [series] = wait_until(query_series, seconds=60)
    finally:
        server.terminate()
    assert (series["metric"]["prog_name"], series["value"][1]) == ("work_1000", "1234")


def test_the_demo_exports_metrics_that_promtool_accepts(serve):
    daemon = serve(command="demo --serve")
    scrape = daemon.wait_until("program_cpu_seconds_total", prog_name="demo_policy")
    assert scrape.get_value("program_runs_total", prog_name="demo_connection_tracker") > 0
    assert scrape.get_value("program_runs_total", prog_name="demo_policy") is None
    assert scrape.get_value("program_unprobed", prog_name="demo_policy", reason="tail_called") == 1
    scrape.check_with_promtool()


def test_a_selected_program_without_btf_gets_kernel_statistics(serve, keep):
    target = keep(load_without_btf("bare"))
    daemon = serve("-b", "bare")
    daemon.scrape()
    target.run(77)
    scrape = daemon.wait_until("program_runs_total", prog_id=target.id)
    assert scrape.get_value("program_runs_total", prog_id=target.id) == 77
    assert scrape.get_value("program_unprobed", prog_id=target.id, reason="no_btf") == 1
    assert scrape.get_value("program_info", prog_id=target.id, method="kernel") == 1
    assert not scrape.select("program_events_total", prog_id=target.id)


def test_unprintable_bytes_in_an_owner_name_are_escaped(load, serve):
    target = load("work_0")
    code = r"""if True:
        import time
        open("/proc/self/comm", "wb", buffering=0).write(b'a"\n\xff\x1b[1m')
        print()
        time.sleep(99)
    """
    with spawn_python(code, pass_fds=[target.fd]):
        target.close()
        scrape = serve().wait_until("program_info", prog_id=target.id)
    [info] = scrape.select("program_info", prog_id=target.id)
    assert info.labels["owner"] == r'a"\n\udcff\x1b[1m'


@pytest.mark.parametrize(("signal_number", "status"), [(signal.SIGTERM, 0), (signal.SIGKILL, -9)])
def test_no_bpf_object_outlives_the_daemon(signal_number, status, load, serve):
    target, daemon = load("work_0"), serve()
    daemon.scrape()
    pid = daemon.process.pid
    held_ids = set()
    for fd in os.listdir(f"/proc/{pid}/fd"):
        with suppress(FileNotFoundError):
            held_ids.add(loaded.read_fdinfo(fd, pid).get("prog_id"))
    assert len(held_ids) > 3
    assert daemon.stop(signal_number) == status
    wait_until(lambda: not any(is_loaded(int(program_id)) for program_id in held_ids - {None}))
    before = target.get_run_counts()
    target.run()
    assert target.get_run_counts() == before  # so the statistics are off


@pytest.mark.parametrize("command", ["serve --web.listen-address 127.0.0.1:0", "list", "demo"])
def test_without_privileges(command):
    argv = ["setpriv", "--bounding-set=-all", "--inh-caps=-all", *BPFSTAT, *command.split()]
    assert "CAP_SYS_ADMIN" in get_error_message(
        subprocess.run(argv, capture_output=True, text=True)
    )


def test_without_libbpf():
    code = """if True:
        import bpfskel.native, runpy
        bpfskel.native.LIBBPF = "libbpf-that-is-missing.so.1"
        runpy.run_module("bpfstat")
    """
    result = subprocess.run([sys.executable, "-c", code, "list"], capture_output=True, text=True)
    assert "apt install libbpf1" in get_error_message(result)


def test_a_port_in_use_is_reported():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        message = get_error_message(run_bpfstat("serve", "--web.listen-address", address))
    assert address in message
    assert "--web.listen-address" in message


def test_list(load, keep):
    long_named = load("a_name_that_is_too_long_for_the_kernel")
    bare, chain = keep(load_without_btf()), keep(Chain())
    programs = {
        program["id"]: program for program in json.loads(run_bpfstat("list", "--json").stdout)
    }
    assert programs[long_named.id]["name"] == "a_name_that_is_too_long_for_the_kernel"
    assert programs[long_named.id]["owner"]
    assert (programs[bare.id]["probe"], programs[bare.id]["reason"]) == (False, "no_btf")
    assert programs[chain.callee.id]["attached_to"] == "tail_call:chain_entry"
    lines = run_bpfstat("list").stdout.splitlines()
    assert any(line.split()[:1] == [str(bare.id)] and "no: no_btf" in line for line in lines)
