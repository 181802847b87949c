"""Starting on a host with many programs to probe."""

import os
import socket
import urllib.error
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.daemon import Scrape, wait_until

PROGRAM_COUNT = 100


@pytest.mark.timeout(400)
@pytest.mark.slow
def test_scrapes_and_the_watchdog_are_served_while_probes_attach(load, serve, keep, tmp_path):
    for _ in range(PROGRAM_COUNT):
        load("work_0")
    # systemd raises this limit too. The default of 10 messages fills during one slow scrape.
    Path("/proc/sys/net/unix/max_dgram_qlen").write_text("512")
    systemd = keep(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK))
    systemd.bind(address := str(tmp_path / "notify"))
    environment = {"NOTIFY_SOCKET": address, "WATCHDOG_USEC": "1000000"}
    daemon = serve("-b", "work_0", "--budget", 100, env=os.environ | environment)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    messages, probed_before_ready = [], set()

    def count_probed(scrape):
        return len(scrape.select("program_info", method="probe"))

    def poll_readiness():
        try:
            opener.open(f"{daemon.url}/-/ready").close()
        except urllib.error.HTTPError as error:
            with error:
                assert error.code == 503
            probed_before_ready.add(count_probed(Scrape(daemon.fetch())))
        else:
            return count_probed(daemon.scrape())
        finally:
            with suppress(BlockingIOError):
                while True:
                    messages.extend(systemd.recv(4096).decode().splitlines())

    assert wait_until(poll_readiness, seconds=300) == PROGRAM_COUNT
    assert len(probed_before_ready - {0, PROGRAM_COUNT}) >= 2
    assert messages[: messages.index("READY=1")].count("WATCHDOG=1") >= 2
