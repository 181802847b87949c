"""The shipped unit, in a guest that runs systemd."""

import shutil
import sys
import urllib.request
from contextlib import contextmanager
from pathlib import Path

from tests.harness import CHECKOUT

from .daemon import fetch_fresh_scrape
from .targets import run_shell

CONFIG = Path("/etc/bpfstat/bpfstat.yml")
COMMAND = Path("/usr/local/bin/bpfstat")
UNITS = Path("/etc/systemd/system")


@contextmanager
def run_service(config, drop_in=""):
    """The guest has no network for `make install`, so the unit runs the checkout's bpfstat."""
    CONFIG.parent.mkdir(exist_ok=True)
    CONFIG.write_text(config)
    COMMAND.unlink(missing_ok=True)
    COMMAND.symlink_to(Path(sys.executable).with_name("bpfstat"))
    shutil.copy(CHECKOUT / "systemd/bpfstat.service", UNITS)
    (UNITS / "bpfstat.service.d").mkdir(exist_ok=True)
    (UNITS / "bpfstat.service.d/test.conf").write_text(
        f"[Service]\nProtectHome=tmpfs\nBindReadOnlyPaths={CHECKOUT} {sys.base_prefix}\n"
        f"Environment=PYTHONPATH={CHECKOUT}/daemon:{CHECKOUT}/skel\n{drop_in}"
    )
    run_shell(f"systemd-sysusers {CHECKOUT}/systemd/bpfstat.sysusers")
    try:
        run_shell("systemctl start bpfstat")
        yield
    finally:
        run_shell("systemctl stop bpfstat")
        COMMAND.unlink()
        print(run_shell("journalctl --unit bpfstat --output cat"))


def get_unit_property(name):
    return run_shell(f"systemctl show --value --property {name} bpfstat").strip()


def download(path):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:10435{path}", timeout=60) as response:
        return response.read()


def get(path):
    return download(path).decode()


def scrape():
    return fetch_fresh_scrape(lambda: get("/metrics"))
