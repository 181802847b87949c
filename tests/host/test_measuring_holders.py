"""A bpfstat process is the owner of only the programs that it loaded."""

import os
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

from bpfskel import loaded
from bpfstat.discover.catalog import Catalog
from bpfstat.discover.finders import LabelKind
from bpfstat.discover.finders.processes import ProcessFinder
from tests.support.daemon import wait_until

COMMAND = [Path(sys.executable).with_name("bpfstat")]


@contextmanager
def start_bpfstat(*arguments):
    with subprocess.Popen([*COMMAND, *arguments], stdout=subprocess.PIPE) as child:
        try:
            child.stdout.readline()
            yield child
        finally:
            child.terminate()


def read_held_program_ids(pid):
    program_ids = set()
    for fd in os.listdir(f"/proc/{pid}/fd"):
        with suppress(OSError):
            program_ids.add(int(loaded.read_fdinfo(fd, pid).get("prog_id", 0)))
    return program_ids


def find_owner_pids(program_ids):
    catalog = Catalog(None)
    catalog.refresh()
    programs = {key: value for key, value in catalog.programs.items() if key in program_ids}
    findings = filter(None, ProcessFinder(None)(programs, catalog.programs))
    return {
        programs[finding.program_id].name: finding.pid
        for finding in findings
        if finding.kind is LabelKind.OWNER
    }


def test_stat_is_not_the_owner_of_a_program_that_it_holds(keep, load):
    stat = keep(start_bpfstat("stat", "-b", "work_0", "--", "sh", "-c", "echo; exec sleep 30"))
    target = load("work_0")
    wait_until(lambda: target.id in read_held_program_ids(stat.pid))
    assert find_owner_pids({target.id}) == {"work_0": os.getpid()}


def test_demo_is_the_owner_of_its_programs(keep):
    demo = keep(start_bpfstat("demo"))
    names = "demo_checksum", "demo_connection_tracker", "demo_policy", "demo_router"
    assert find_owner_pids(read_held_program_ids(demo.pid)) == dict.fromkeys(names, demo.pid)
