"""The parsers of /proc accept arbitrary bytes in names that users choose."""

import os
import re
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from bpfskel.loaded import parse_fdinfo
from bpfstat import mounts
from bpfstat.discover import kallsyms, workloads
from bpfstat.discover.kallsyms import KernelSymbols

SEPARATORS = [
    *(character.encode() for character in "\r\n\t\v\f\x1c\x85\u2028 :\\"),
    b"\\040",
    b"\xff",
]
FORGED_LINES = [b"\nprog_id:\tx", b"\nmap_type:\t1", b"\r0::/forged"]
NAMES = st.lists(
    st.binary(max_size=4) | st.sampled_from(SEPARATORS + FORGED_LINES), max_size=8
).map(lambda parts: b"".join(parts).replace(b"\0", b""))
BASE_ADDRESS = 0xFFFFFFFF81000000


@pytest.fixture(scope="module")
def proc_file(tmp_path_factory):
    return tmp_path_factory.mktemp("proc") / "file"


def escape_mount_field(field):
    return re.sub(rb"[ \t\n\\]", lambda match: b"\\%03o" % match[0][0], field)


@given(source=NAMES, name=NAMES)
@example(source=b"", name=b"\r")
def test_mount_points_round_trip(proc_file, source, name):
    path = b"/mnt/x" + name
    fields = escape_mount_field(source), escape_mount_field(path)
    proc_file.write_bytes(b"%s %s tmpfs rw 0 0\nbpf /sys/fs/bpf bpf rw 0 0\n" % fields)
    with patch.object(mounts, "TABLE", proc_file):
        assert mounts.list_mount_points("tmpfs") == [Path(os.fsdecode(path))]
        assert mounts.list_mount_points("bpf") == [Path("/sys/fs/bpf")]


@given(key=st.sampled_from([b"name", b"path"]), name=NAMES)
def test_a_file_name_cannot_forge_fdinfo_fields(key, name):
    data = b"link_type:\tperf\nprog_id:\t7\n%s:\t/%s\noffset:\t0x10\n" % (key, name)
    assert parse_fdinfo(data) == {"link_type": "perf", "prog_id": "7"}


@given(name=NAMES)
def test_cgroup_paths_round_trip(name):
    path = b"/" + name.replace(b"\n", b"") + b"x.service"  # The kernel refuses a newline.
    paths = workloads.parse_cgroup_paths(b"2:cpu,cpuacct:%s\n0::%s\n" % (path, path))
    assert paths == dict.fromkeys(["cpu,cpuacct", ""], os.fsdecode(path))
    assert workloads.get_cgroup_name(paths[""]).isprintable()


@given(module=NAMES, chunk_size=st.integers(1, 200))
def test_kallsyms_is_read_with_any_module_name_and_chunk_size(proc_file, module, chunk_size):
    first, second, third = (BASE_ADDRESS + offset for offset in (0, 256, 512))
    proc_file.write_bytes(
        b"%x t hook.isra.0\t[%s]\n%x T hook_caller\n%x T hook\n%016x T hook\n"
        % (first, module, second, third, 0)
    )
    with patch.object(kallsyms, "_CHUNK_BYTES", chunk_size):
        complete, filtered = KernelSymbols(proc_file), KernelSymbols(proc_file, "hook")
    assert list(filtered) == [("hook.isra.0", first, second), ("hook", third, 2**64 - 1)]
    assert [complete.get_name(first), complete.get_name(second)] == ["hook.isra.0", "hook_caller"]
    assert [filtered.get_name(first), filtered.get_name(second)] == ["hook.isra.0", None]
