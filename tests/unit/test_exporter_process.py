"""Supervision of a hung exporter process, and the exporter's use of Tornado."""

import ast
import signal
import subprocess
import time
from pathlib import Path

import tornado

from bpfstat.cli.main import build_parser
from bpfstat.config.daemon import load_config
from bpfstat.exporter import http
from bpfstat.service.exporter_process import ExporterProcess, Restarted


def test_replacing_an_exporter_that_cannot_be_killed_does_not_block(monkeypatch):
    def refuse_kill(_):
        raise PermissionError

    def record_process(*args, **kwargs):
        processes.append(popen(*args, **kwargs))
        return processes[-1]

    popen, processes = subprocess.Popen, []
    monkeypatch.setattr(subprocess, "Popen", record_process)
    config = load_config(build_parser().parse_args(["serve", "--web.listen-address=127.0.0.1:0"]))
    with ExporterProcess(config) as exporter:
        exporter.wait_until_listening()
        processes[0].send_signal(signal.SIGSTOP)
        calls, demands, durations = [], [], []
        try:
            with monkeypatch.context() as patch:
                patch.setattr(popen, "kill", refuse_kill)
                exporter.call_when_synced(lambda: calls.append("synced"))
                assert calls == []
                while not demands:
                    exporter.due_at, start = 0.0, time.monotonic()
                    demands += exporter.run_pending()
                    durations.append(time.monotonic() - start)
                    time.sleep(0.01)
        finally:
            processes[0].kill()
            processes[0].wait()
    assert (calls, list(map(type, demands))) == (["synced"], [Restarted])
    assert max(durations) < 1


def test_the_http_server_uses_no_private_member_of_tornado():
    def find_private_names(paths):
        nodes = [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]
        names = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        names |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        return {name for name in names if name.startswith("_") and not name.endswith("__")}

    modules = "web", "routing", "httpserver", "tcpserver", "http1connection", "iostream"
    private_names = find_private_names(Path(tornado.__file__).with_name(f"{m}.py") for m in modules)
    assert "_auto_finish" in private_names
    used_names = find_private_names(Path(http.__file__).parent.glob("*.py"))
    assert used_names & private_names == set()
