"""What a client can learn about excluded programs, and how much daemon CPU time it can use."""

import contextlib
import re
import socket
import time

import pytest

from bpfstat.config.selectors import parse_selectors
from bpfstat.config.settings import Settings
from bpfstat.discover.attachments import Attachments
from bpfstat.engine.local import LocalEngine
from bpfstat.ipc import protocol, server
from bpfstat.pipeline.measurement import ActiveMeasurement
from tests.support import profiles, targets
from tests.support.clients import Client, frame_message
from tests.support.daemon import wait_until
from tests.support.users import GROUP
from tests.support.watching import make_measurement_config

SET_COMM_SCRIPT = (
    "open('/proc/self/comm', 'w').write('secret'); import time; print(); time.sleep(99)"
)


@pytest.fixture
def owners(monkeypatch):
    """Replace the owner search with a mapping from program id to owner."""
    by_program = {}
    monkeypatch.setattr(Attachments, "get_owner", lambda _, program_id: by_program.get(program_id))
    return by_program


def get_profiled_ids(engine, handle, visible):
    """Return the programs in a profile, once it has further samples of `visible`."""

    def count_samples():
        programs = engine.take_snapshot(handle).profile.programs
        return sum(program.samples for program in programs if program.id == visible.id)

    before = count_samples()
    engine.wait_until(lambda: count_samples() > before + 200)
    return {
        program.id for program in engine.take_snapshot(handle).profile.programs if program.stacks
    }


def test_a_program_is_hidden_while_its_owner_is_unknown_or_was_excluded(watch, owners, keep):
    secret, visible = (keep(profiles.run_busy_xdp("xdp_maps")) for _ in range(2))
    owners[visible.id] = "public"
    engine = watch()
    request = make_measurement_config(
        forbidden=parse_selectors(["owner:secret"]), profile_stacks=100
    )
    handle = engine.add(request)
    for owner in (None, "", "secret", "/sys/fs/bpf/pins"):
        owners[secret.id] = owner
        engine._host.attachments.revision += 1
        assert secret.id not in get_profiled_ids(engine, handle, visible)


def test_an_excluded_owner_that_exits_during_a_profile_leaves_no_source_lines(serve, keep):
    visible = keep(profiles.run_busy_xdp("xdp_maps"))
    with contextlib.ExitStack() as stack:
        secret = stack.enter_context(profiles.run_busy_xdp("xdp_maps"))
        stack.enter_context(targets.spawn_python(SET_COMM_SCRIPT, pass_fds=[secret.fd]))
        client = keep(Client(serve("--exclude", "owner:secret", "--budget", 100)))
        handle = client.add(all_programs=True, labels=True, profile_stacks=1000)

        def get_owner():
            rows = client.take_snapshot(handle).rows
            return next((row.owner for row in rows if row.identity.id == secret.id), None)

        assert wait_until(get_owner) == "secret"
        time.sleep(1)
    wait_until(lambda: not targets.is_loaded(secret.id))
    profiled_ids = {program.id for program in client.take_snapshot(handle).profile.programs}
    assert profiled_ids & {visible.id, secret.id} == {visible.id}


def test_the_client_whose_collections_exceed_the_cpu_limit_is_disconnected(
    keep, tmp_path, monkeypatch
):
    """The server runs in this process, so that one measurement can be made expensive."""
    update_selection = ActiveMeasurement.update_selection

    def update_selection_slowly(self, listing):
        deadline = time.thread_time() + 0.1 * self.config.raw
        while time.thread_time() < deadline:
            pass
        return update_selection(self, listing)

    monkeypatch.setattr(ActiveMeasurement, "update_selection", update_selection_slowly)
    monkeypatch.setattr(server, "_MAX_CPU_SHARE", 0.02)
    monkeypatch.setattr(server, "_BURST_SECONDS", 0.5)
    engine = keep(LocalEngine(Settings(interval=0.1)))
    socket_server = keep(server.SocketServer(engine))
    socket_server.configure(tmp_path / "socket", GROUP, ())
    streams = [keep(socket.socket(socket.AF_UNIX)) for _ in range(2)]
    for stream, is_expensive in zip(streams, (False, True), strict=True):
        stream.connect(str(tmp_path / "socket"))
        request = protocol.Add(protocol.Query(raw=is_expensive), True)
        stream.sendall(frame_message(protocol.REQUESTS.encode(request)))
    for expected_count in (2, 1):
        while len(socket_server.measurements) != expected_count:
            engine.wait(socket_server.due_at, socket_server.fds)
            socket_server.run_pending()
    assert [b"too much of the daemon's CPU" in stream.recv(9999) for stream in streams] == [
        False,
        True,
    ]


def test_the_log_records_every_granted_request(serve):
    daemon, selectors = serve(), tuple(f"{'a' * 99}{index}*" for index in range(200))
    for query, expected in (
        ({"profile_stacks": 9}, "profiles all programs$"),
        ({"profile_stacks": 9, "dry_run": True}, "profiles all programs and lists the programs$"),
        ({"all_programs": True, "maps": True}, "measures all programs and lists the maps$"),
        (
            {"select": selectors, "events": ("faults",), "filters": {"a": "uid  == 7"}},
            r"probes a+0\*,.*,\+184; events page-faults; filter uid == 7$",
        ),
    ):
        with Client(daemon) as client:
            client.add(**query)
        assert re.search(rf"(?m)pid \d+\) {expected}", daemon.log)
