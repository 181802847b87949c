"""Names with control characters and invalid UTF-8 are escaped and cause no failure."""

import json
import os
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from bpfskel import loaded
from bpfskel.links import get_link_info
from bpfstat.discover.cgroup_index import CgroupIndex
from tests.support.daemon import run_bpfstat
from tests.support.discovery import Discovery, disable_search_limits
from tests.support.hooks import attach_to_cgroup, attach_to_perf_event, create_cgroup
from tests.support.targets import mount_private_bpffs, open_tracing_event, spawn_python

OWN_COMM = Path("/proc/self/comm").read_text().strip()
NAME, ESCAPED_NAME = "a\r\x1b\udcffb", r"a\r\x1b\udcffb"
SLEEP_SCRIPT = "import signal; print(); signal.pause()"
CGROUP_INET_EGRESS = 1


@pytest.fixture
def discovery(keep, monkeypatch):
    disable_search_limits(monkeypatch)
    return keep(Discovery())


def test_a_mount_point_that_ends_in_a_carriage_return(keep, load, tmp_path):
    (mount_point := tmp_path / "mount\r").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", mount_point], check=True)
    keep(ExitStack()).callback(subprocess.run, ["umount", mount_point], check=True)
    target = load("work_0")
    result = run_bpfstat("list", "--json")
    assert (result.returncode, result.stderr) == (0, "")
    assert target.id in [program["id"] for program in json.loads(result.stdout)]


@pytest.mark.guests("6.12", "newest")
def test_a_uprobe_path_with_a_newline_is_escaped(discovery, keep, load, tmp_path):
    path = shutil.copy("/bin/true", tmp_path / "file\nprog_id:\tx")
    target = load("at_kprobe", "hooks")
    event_type = int(Path("/sys/bus/event_source/devices/uprobe/type").read_text())
    event = keep(open_tracing_event(event_type, 0, os.fsencode(path)))
    keep(attach_to_perf_event(target, event, link=True))
    event.close(), target.close()  # Only the link identifies the owner and the attach point.
    discovery.wait_for_labels(target, OWN_COMM, rf"uprobe:{tmp_path}/file\nprog_id:\tx")


@pytest.mark.guests("5.10", "6.12")
def test_links_name_their_tracepoint_and_iterator(discovery, keep, load):
    tracer = load("tiny_tracer", "tracers")
    keep(tracer.attach("sched_process_exit"))
    discovery.wait_for_labels(tracer, OWN_COMM, "tracepoint:sched_process_exit")
    attach_points = set()
    for link_id in loaded.iter_ids(loaded.ObjectKind.LINK):
        with loaded.open_by_id(loaded.ObjectKind.LINK, link_id) as link:
            attach_points.add(get_link_info(link.fd).attach_point)
    assert "iterator:bpf_prog" in attach_points  # The link of `discovery.iterator`.


def test_a_cgroup_name_is_escaped(discovery, keep, load):
    target, directory = load("at_cgroup", "hooks"), keep(create_cgroup(f"{NAME}.service"))
    holder = keep(spawn_python(SLEEP_SCRIPT, pass_fds=[target.fd]))
    (directory / "cgroup.procs").write_text(str(holder.pid))
    keep(attach_to_cgroup(target, directory, CGROUP_INET_EGRESS))
    discovery.wait_for_labels(target, f"{ESCAPED_NAME}.service", f"cgroup:/{ESCAPED_NAME}.service")
    assert CgroupIndex().get_directory(holder.pid) == directory


def test_a_comm_is_escaped(discovery, keep, load):
    target = load("work_0")
    code = rf"open('/proc/self/comm', 'wb', 0).write(b'a\n\r\xff'); {SLEEP_SCRIPT}"
    keep(spawn_python(code, pass_fds=[target.fd]))
    discovery.wait_for_labels(target, r"a\n\r\udcff")


def test_pin_and_interface_names_are_escaped(discovery, keep, load):
    target, pin_directory = load("at_xdp", "hooks"), keep(mount_private_bpffs())
    target.pin(pin_directory / NAME), target.close()
    interface = "a\x1b\udcff"  # The kernel refuses whitespace.
    subprocess.run(["ip", "link", "add", interface, "type", "dummy"], check=True)
    keep(ExitStack()).callback(subprocess.run, ["ip", "link", "del", interface], check=True)
    attach_command = ["ip", "link", "set", interface, "xdpgeneric", "pinned", pin_directory / NAME]
    subprocess.run(attach_command, check=True)
    discovery.wait_for_labels(target, f"{pin_directory}/{ESCAPED_NAME}", r"xdp:a\x1b\udcff")
