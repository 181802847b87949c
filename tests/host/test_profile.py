import json
import re
import shlex
import signal
import socket
import struct
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import contextmanager

import numpy as np
import pytest

from bpfskel import loaded
from bpfskel.native import get_libbpf
from bpfskel.skeleton import Skeleton
from bpfstat.collectors.samples.stacks import Stacks
from bpfstat.collectors.samples.streams import _JITTER
from bpfstat.discover import access
from bpfstat.discover.catalog import Catalog
from bpfstat.discover.kallsyms import KernelSymbols
from bpfstat.pipeline.classify import Hits
from bpfstat.pipeline.profiles.symbolizer import Symbolizer
from tests.support import profiles, targets
from tests.support.daemon import BPFSTAT, run_bpfstat, wait_until
from tests.support.terminal import Terminal

pytestmark = pytest.mark.exclusive

SAMPLE_HZ = 4999
_DRIVERS = {"xdp": profiles.run_busy_xdp, "traced": profiles.load_behind_tail_call}


@pytest.mark.parametrize("kind", _DRIVERS)
def test_three_line_shares_are_within_three_percentage_points(kind):
    with _DRIVERS[kind](f"{kind}_lines") as program:
        profile = profiles.record_profile(program, 15_000, SAMPLE_HZ)
    shares = [profiles.get_line_share(profile, marker) for marker in ("ten", "thirty", "sixty")]
    print(shares)
    assert shares == pytest.approx([10, 30, 60], abs=3)
    assert [function["name"] for function in profile["functions"]] == ["inner", f"{kind}_lines"]


@pytest.mark.parametrize("kind", _DRIVERS)
def test_two_map_shares_are_within_three_percentage_points(kind):
    with _DRIVERS[kind](f"{kind}_maps") as program:
        profile = profiles.record_profile(program, 15_000, SAMPLE_HZ)
    print(profiles.get_map_shares(profile))
    expected = {"a_busy_map_with_a_long_name": 80, "quiet": 20}
    assert profiles.get_map_shares(profile) == pytest.approx(expected, abs=3)


@pytest.mark.parametrize(
    ("name", "map_name"), [("xdp_either_map", "(unknown)"), ("xdp_ring", "ring")]
)
def test_a_map_is_named_only_if_it_is_certain(name, map_name):
    with profiles.run_busy_xdp(name) as program:
        profile = profiles.record_profile(program, 500, SAMPLE_HZ)
    [map_row] = profile["maps"]
    helpers = [helper for helper in profile["helpers"] if re.search("elem|ringbuf", helper["name"])]
    assert (map_row["name"], map_row["samples"]) == (
        map_name,
        sum(helper["samples"] for helper in helpers),
    )


def test_a_program_without_btf_gets_offsets_and_maps(keep):
    with Skeleton("profiled", targets.PROGRAMS) as skeleton:
        skeleton.keep_only("xdp_maps")
        skeleton.load()
        code, xdp = skeleton.get_program_image("xdp_maps").code, loaded.PROGRAM_TYPES.index("xdp")
        fd = get_libbpf().bpf_prog_load(xdp, b"bare", b"GPL", code, len(code) // 8, None)
    profile = profiles.record_profile(
        keep(profiles.run_continuously(keep(targets.Target(fd)))), 4000, SAMPLE_HZ
    )
    assert all(re.fullmatch(r"bare\+0x[0-9a-f]{1,3}", line["name"]) for line in profile["lines"])
    assert "clang -g" in profile["notes"][0]
    assert profiles.get_map_shares(profile) == pytest.approx(
        {"a_busy_map_with": 80, "quiet": 20}, abs=3
    )


def test_a_selection_includes_its_callees_unless_they_are_excluded(keep):
    keep(profiles.load_behind_tail_call("traced_lines"))
    keep(profiles.run_busy_xdp("xdp_maps"))

    def get_profiled_names(*flags):
        result = run_bpfstat("profile", *flags, "--timeout", 300, "--format", "json")
        return {program["name"] for program in json.loads(result.stdout)["programs"]}

    assert get_profiled_names("-b", "traced_entry") == {"traced_entry", "traced_lines"}
    assert get_profiled_names("-b", "traced_entry", "--exclude", "traced_lines") == {"traced_entry"}
    assert get_profiled_names("--exclude", "traced_*") & {"xdp_maps", "traced_lines"} == {
        "xdp_maps"
    }


def test_a_program_that_the_command_loads_and_unloads_keeps_its_lines_and_maps():
    code = "from tests.support.targets import *; load('xdp_maps', 'profiled').run(10000); exit(7)"
    result = run_bpfstat("profile", "-b", "xdp_maps", "--", sys.executable, "-c", code)
    assert result.returncode == 7
    assert "PUT(BUSY);" in result.stdout and " quiet\n" in result.stdout
    assert "unknown" not in result.stdout


def test_compare_finds_the_line_that_doubled(tmp_path):
    for name in ("xdp_lines", "xdp_edited"):
        with profiles.run_busy_xdp(name) as program:
            flags = "-b", program.id, "-F", SAMPLE_HZ, "--timeout", 500, "-o", tmp_path / "new.json"
            assert run_bpfstat("profile", *flags).returncode == 0
        text = (tmp_path / "new.json").read_text()
        (tmp_path / name).write_text(text.replace("xdp_edited", "xdp_lines"))
    result = run_bpfstat("compare", tmp_path / "xdp_lines", tmp_path / "xdp_edited")
    print(result.stdout)
    assert re.search(r"LINE\n +- .* /\* doubled \*/\n.* - .* /\* thirty \*/\n", result.stdout)


def test_the_frequency_is_kept_regardless_of_overhead():
    with profiles.run_busy_xdp("xdp_lines") as program:
        profile = profiles.record_profile(program, 2000, 9999)
    # Each period is drawn at random from a range around the requested period.
    assert profile["sampled-seconds"] / profile["samples"] == pytest.approx(
        1 / 9999, rel=_JITTER + 0.01
    )


def test_no_format_contains_a_kernel_address(keep, tmp_path):
    keep(profiles.run_busy_xdp("xdp_maps"))
    for name in ("txt", "json", "folded", "html", "pb.gz"):
        path = tmp_path / f"profile.{name}"
        assert (
            run_bpfstat("profile", "-b", "xdp_maps", "--timeout", 100, "-o", path).returncode == 0
        )
        text = (
            profiles.run_go_pprof(path.read_bytes(), "-raw")
            if name == "pb.gz"
            else path.read_text()
        )
        assert "htab_map_update_elem" in text
        assert not re.search(r"ffff[0-9a-f]{4}|18446\d{15}", text)


@pytest.mark.parametrize(
    ("flags", "status", "cause"),
    [
        ("-b no_such_program", 255, "no loaded program matches"),
        ("-o /no/such/directory/x.html", 1, "cannot write"),
        ("-F 0", 2, "from 10 to 10000"),
        ("-- no-such-command", 255, "no such command"),
    ],
)
def test_invalid_flags_are_reported_with_a_cause(flags, status, cause):
    result = run_bpfstat("profile", "--timeout", 10, *flags.split())
    assert (result.returncode, result.stdout) == (status, "")
    assert cause in result.stderr and "Traceback" not in result.stderr


def test_sigint_ends_the_profile_with_a_report(keep):
    keep(profiles.run_busy_xdp("xdp_lines"))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*BPFSTAT, "profile"], **pipes) as process:
        assert "until Ctrl-C" in process.stderr.readline()
        time.sleep(0.3)
        process.send_signal(signal.SIGINT)
        assert "/* thirty */" in process.communicate()[0]


@contextmanager
def _run_libbpf_tool(command):
    """Run one of libbpf-tools, with a tracefs that no other process sees."""
    script = f"{profiles.MOUNT_TRACEFS}; exec {command} >/dev/null"
    with subprocess.Popen(["unshare", "-m", "sh", "-c", script]) as tool:
        try:
            yield
        finally:
            tool.kill()


@pytest.mark.parametrize(
    ("command", "names"),
    [
        ("syscount -L", ["sys_enter", "sys_exit"]),
        (
            "opensnoop -x",
            [f"tracepoint__syscalls__sys_{side}_openat" for side in ("enter", "exit")],
        ),
    ],
)
@pytest.mark.slow
def test_the_functions_of_libbpf_tools_agree_with_perf(command, names, keep):
    script = "import os\nprint()\nwhile True: os.close(os.open('/', os.O_PATH))"
    child = keep(targets.spawn_python(script))
    keep(_run_libbpf_tool(f"{command} -p {child.pid}"))
    wait_until(lambda: names[1] in run_bpfstat("profile", "--timeout", 100).stdout)
    actual, expected = profiles.compare_functions_with_perf(names, 7000, seconds=4, hertz=9999)
    print(profiles.get_largest_difference(actual, expected))
    assert profiles.get_largest_difference(actual, expected)[0] <= 3


def test_the_functions_of_xdp_filter_agree_with_perf(keep):
    load_command = (
        f"LIBXDP_BPFFS={keep(targets.mount_private_bpffs())} xdp-filter load -m skb -f ethernet lo"
    )
    command = ["unshare", "-n", "sh", "-c", f"{load_command} >&2; ip -j link show lo; read _"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as namespace:
        [link] = json.loads(namespace.stdout.readline())
        entry = keep(loaded.open_by_id(loaded.ObjectKind.PROGRAM, link["xdp"]["prog"]["id"]))
        with profiles.run_continuously(entry):
            actual, expected = profiles.compare_functions_with_perf(
                ["xdpfilt_alw_eth"], 7000, 4, 9999
            )
    print(actual, profiles.get_largest_difference(actual, expected))
    assert profiles.get_largest_difference(actual, expected)[0] <= 3


def test_a_large_program_and_a_thousand_others_are_symbolized(load):
    access.raise_limits()
    large = load("xdp_large", "large")
    assert len(loaded.dump_program(large.fd).translated) > 8 * 100_000
    ids = [large.id, *(load("work_0").id for _ in range(1000))]
    catalog = Catalog(None)
    catalog.refresh()
    # Each function is hit at 25 offsets, and in a helper from each of the large program's calls.
    helper = KernelSymbols().get_address("htab_map_update_elem")
    chains = [
        (program_id, [start + (end - start) * n // 25])
        for program_id in ids
        for start, end in catalog.code[program_id]
        for n in range(25 if program_id == large.id else 5)
    ]
    jited = loaded.dump_program(large.fd).jited
    for start, end in catalog.code[large.id]:
        code, jited = jited[: end - start], jited[end - start :]
        calls = (offset for offset in range(len(code) - 4) if code[offset] == 0xE8)
        returns = (
            start + offset + 5
            for offset in calls
            if start + offset + 5 + struct.unpack_from("i", code, offset + 1)[0] == helper
        )
        chains += [(large.id, [helper, address]) for address in returns]
    ends = np.cumsum([len(chain) for _, chain in chains])
    addresses = np.array([address for _, chain in chains for address in chain], np.uint64)
    ones, starts = np.ones(len(chains)), np.array([0, *ends[:-1]])
    hits = Hits(
        np.array([program_id for program_id, _ in chains]),
        ones,
        ones,
        Stacks(addresses, starts, ends, ends),
    )

    stacks = Symbolizer().symbolize_stacks(hits, catalog.programs)
    in_maps = [stack for stack in stacks[catalog.programs[large.id]] if stack.map]
    assert len({stack.calls[0].function for stack in in_maps if stack.map.name == "table"}) == 200
    assert len(stacks) == 1001


def _fetch_profile(daemon, query):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(f"{daemon.url}/debug/pprof/profile?{query}", timeout=60) as response:
            return response.status, response.read()
    except urllib.error.HTTPError as error:
        with error:
            return error.status, error.read()


def test_the_daemon_serves_pprof_only_once_it_is_enabled(serve, keep, tmp_path):
    keep(profiles.run_busy_xdp("xdp_maps"))
    config = tmp_path / "bpfstat.yml"
    config.write_text("budget: 1")
    daemon = serve("--config", config)
    status, body = _fetch_profile(daemon, "seconds=1")
    assert status == 404 and b"--web.enable-pprof" in body
    config.write_text("web.enable_pprof: true")
    daemon.process.send_signal(signal.SIGHUP)
    wait_until(lambda: "reloaded" in daemon.log)
    status, body = _fetch_profile(daemon, "seconds=2")
    top = profiles.run_go_pprof(body, "-top", "-cum")
    print(top)
    assert re.search(r"Duration: 2(\.\d+)?s", top)
    assert all(name in top for name in ("xdp_maps", "PUT(BUSY);", "map:quiet"))


def test_the_daemon_bounds_the_length_and_number_of_profiles(serve, keep):
    daemon = serve("--web.enable-pprof")
    for seconds in ("0", "301", "-1", "1.5", "nan", "", "9" * 5000):
        assert _fetch_profile(daemon, f"seconds={seconds}")[0] == 400

    def start_profile():
        client = keep(socket.create_connection(("127.0.0.1", int(daemon.url.rpartition(":")[2]))))
        client.sendall(b"GET /debug/pprof/profile?seconds=300 HTTP/1.1\r\nHost: x\r\n\r\n")
        return client

    clients = [start_profile() for _ in range(4)]
    assert "bpfstat_" in daemon.fetch()
    assert _fetch_profile(daemon, "seconds=1")[0] == 429
    clients[0].close()
    wait_until(lambda: _fetch_profile(daemon, "seconds=1")[0] == 200)
    assert daemon.stop() == 0
    assert "Traceback" not in daemon.log and "rror" not in daemon.log


def test_enter_in_top_opens_the_live_profile(keep):
    keep(profiles.run_busy_xdp("xdp_maps"))
    terminal = keep(Terminal(shlex.join([*BPFSTAT, "top", "--search", "xdp_maps"])))
    terminal.wait_until("xdp_maps: xdp")
    terminal.press_keys("Enter")
    print(terminal.wait_until("PUT(BUSY);", "a_busy_map_with_a_long_name", "Esc back"))
    terminal.press_keys("Escape")
    terminal.wait_until("xdp_maps: xdp")
    terminal.press_keys("q")
    terminal.wait_until("status 0")
