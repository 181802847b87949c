"""bpfstat's event encodings, compared with those that perf passes to the kernel."""

import os
import re
import subprocess
import sys

import pytest

from bpfstat.config import known_events, pmus
from bpfstat.config.events import parse_events
from tests.harness import perf
from tests.unit.test_events import CORE, write_tree

FIELDS = ("type", "config", "config1", "config2")
# Not exclude_guest, which perf sets by default.
FLAGS = {"pinned", "exclusive", "exclude_user", "exclude_hv", "exclude_idle", "exclude_host"}
KNOWN_EVENTS = [
    name
    for name in dict.fromkeys(known_events.list_event_names())
    if name != "runs" and "_" not in name
]
ABBREVIATED_EVENTS = [
    "l1d",
    "l1-i-miss",
    "L2-write-refs",
    "Data-TLB-misses-store",
    "btb-read",
    "r1a8",
]
MODIFIED_EVENTS = [
    f"cycles:{letters}" for letters in ("k", "uk", "kh", "G", "GH", "I", "D", "e", "kDI")
]
TERMS = ["event=0x1c2,inv", "retired", "retired,ldlat=3", "r1a8", "config=5,config2=9,name=a"]


def read_perf_encodings(event_specs, sysfs):
    command = [perf.ensure_binary(), "stat", "-vv", "-e", ",".join(event_specs), "true"]
    environment = os.environ | {"SYSFS_PATH": str(sysfs)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    encodings = []
    counting_log = result.stderr.partition("Control descriptor")[
        2
    ]  # earlier ones are feature tests
    for block in re.findall(r"perf_event_attr:\n(.*?)\n---", counting_log, re.DOTALL):
        # A union prints as `{ bp_addr, config1 }`, and zero fields may be omitted.
        lines = re.findall(r"(\w+)(?: \})? +(0x[0-9a-f]+|\d+)\b", block)
        attr = {name: int(value, 0) for name, value in lines}
        encodings.append((*(attr.get(field, 0) for field in FIELDS), FLAGS & attr.keys()))
    return encodings


@pytest.mark.parametrize(
    ("cores", "event_specs"),
    [
        pytest.param(
            {"cpu": {"type": 4}},
            [
                *KNOWN_EVENTS,
                *ABBREVIATED_EVENTS,
                *MODIFIED_EVENTS,
                *(f"cpu/{terms}/" for terms in TERMS),
            ],
            id="plain",
        ),
        pytest.param(
            {"cpu_atom": {"type": 100, "cpus": 1}, "cpu_core": {"type": 4, "cpus": 0}},
            # perf expands generic and rNNN events only on real hybrid hardware.
            ["retired", "cpu_atom/event=0x1c2/", "cpu_core/r1a8/", "faults"],
            id="hybrid",
        ),
    ],
)
def test_encodings_are_those_of_perf(cores, event_specs, tmp_path, monkeypatch):
    devices = {name: CORE | files for name, files in cores.items()} | {"software": {"type": 1}}
    monkeypatch.setattr(pmus, "SYSFS", write_tree(tmp_path / "bus/event_source/devices", devices))
    write_tree(tmp_path, {"devices/system/cpu": {"online": "0-1"}})
    actual = [
        (*(getattr(encoding, field) for field in FIELDS), FLAGS & event.flags)
        for text in event_specs
        for (event,) in parse_events([text])
        for encoding in event.encodings
    ]
    assert actual == read_perf_encodings(event_specs, tmp_path)


def test_vendor_names_come_from_libpfm():
    """The codes are Skylake's. libpfm detects the CPU once, so this needs a subprocess."""
    script = """
from bpfskel import pfm
from bpfstat.config.events import parse_events
((event,),) = parse_events(["MEM_LOAD_RETIRED.L3_MISS:k"])
print(event.label, event.multiplexes, *(hex(e.config) for e in event.encodings))
print(pfm.encode_event("mem_load_retired.l3_miss.u"), pfm.encode_event("no_such_event"))
"""
    environment = os.environ | {"LIBPFM_FORCE_PMU": "skl"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output == "mem_load_retired.l3_miss True 0x20d1\n[] []\n"
