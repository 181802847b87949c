"""Maps in every output: `maps`, `top`, a scrape and the landing page."""

import json
import shlex
import urllib.request

import pytest

from bpfskel.skeleton import Skeleton
from tests.monitoring import pods
from tests.support.daemon import BPFSTAT, run_bpfstat
from tests.support.maps import OwnedMap
from tests.support.targets import PROGRAMS, load_without_btf, spawn_python
from tests.support.terminal import Terminal


@pytest.fixture
def firewall(keep):
    """Create a large LRU map, a full hash map, and a ring buffer without a consumer."""
    skeleton = keep(Skeleton("named_maps", PROGRAMS))
    skeleton.load()
    keep(skeleton.get_program("emit")).run(100)
    return (
        keep(OwnedMap("lru_hash", 1 << 18, "recent_flows")).insert(range(1000)),
        keep(OwnedMap("hash", 50, "blocked")).insert(range(50)),
    )


def test_the_maps_command_reports_entries_memory_and_owners(firewall, keep):
    lru, full = firewall
    keep(OwnedMap("hash", 50, "blocked")).insert(range(5))
    report = json.loads(run_bpfstat("maps", "--json").stdout)
    maps = {row["id"]: row for row in report["maps"]}
    assert (maps[lru.id]["entries"], maps[full.id]["fill_ratio"]) == (1000, 1)
    assert maps[lru.id]["memory_bytes"] >= 4 << 20
    ring = next(row for row in maps.values() if row["name"] == "events_for_the_agent")
    assert (ring["entries"], ring["programs"]) == (63 * 1024, ["emit"])
    assert ring["owner"] == maps[lru.id]["owner"] != ""
    owner = next(row for row in report["owners"] if row["owner"] == ring["owner"])
    assert owner["map_bytes"] > maps[lru.id]["memory_bytes"] > owner["program_bytes"] > 0

    lines = run_bpfstat("maps", "--group-by", "name").stdout.splitlines()
    [merged] = [line.split() for line in lines if " blocked " in line]
    assert merged[:4] + merged[6:9] == ["-", "blocked", "x2", "hash", "50", "50", "100%"]


def test_a_map_with_the_bpfstat_prefix_is_internal_only_if_bpfstat_holds_it(keep):
    script = (
        "import sys, time; open('/proc/self/comm', 'w').write(sys.argv[1]); print(); time.sleep(99)"
    )
    map_ids = {}
    for comm in ("agent", "bpfstat"):
        with OwnedMap("hash", 10, "bpfstat_events") as table:
            keep(spawn_python(script, comm, pass_fds=[table.fd]))
            map_ids[comm] = table.id
    rows = {row["id"]: row for row in json.loads(run_bpfstat("maps", "--json").stdout)["maps"]}
    assert rows[map_ids["agent"]]["name"] == "bpfstat_events"
    assert rows[map_ids["agent"]]["owner"] not in ("", "(bpfstat)")
    assert map_ids["bpfstat"] not in rows


def test_the_daemon_exports_map_metrics(firewall, serve):
    lru, full = firewall
    daemon, mapless_daemon = serve(), serve("--max-maps", 0)
    scrape = daemon.scrape()
    scrape.check_with_promtool()
    assert (
        scrape.get_value("map_fill_ratio", map_id=full.id, map_name="blocked", map_type="hash") == 1
    )
    assert scrape.get_value("map_max_entries", map_id=lru.id) == 1 << 18
    assert scrape.get_value("map_entries", map_name="stages_of_the_firewall") is None
    assert sum(sample.value for sample in scrape.select("map_memory_bytes")) == sum(
        sample.value for sample in scrape.select("owner_memory_bytes", part="maps")
    )
    full.delete(range(20))
    lru.close()
    scrape = daemon.scrape()
    assert scrape.get_value("map_entries", map_id=full.id) == 30
    assert scrape.select("map_info", map_id=lru.id) == []

    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(daemon.url) as page:
        assert ">events_for_the_agent\n" in page.read().decode()
    top = run_bpfstat("top", "-n1", "--maps", "--json", "--search", "blocked", "--url", daemon.url)
    assert [row["entries"] for row in json.loads(top.stdout)["maps"]] == [30]

    assert "bpfstat_map" not in mapless_daemon.fetch()
    assert "--max-maps 0" in run_bpfstat("top", "-n1", "--maps", "--url", mapless_daemon.url).stdout


def test_top_switches_to_maps_and_back(firewall, keep):
    terminal = keep(Terminal(shlex.join([*BPFSTAT, "top", "-I", "200"]), width=100, height=40))
    terminal.wait_until("RUNS/S")
    terminal.press_keys("m")
    screen = terminal.wait_until("FILL", "recent_flows", "blocked")
    assert screen.index("recent_flows") < screen.index("blocked")
    terminal.press_keys("f", "/", "hash", "Enter")
    screen = terminal.wait_until("Search: hash  (")
    assert screen.index("blocked") < screen.index("recent_flows")
    assert "ringbuf" not in screen
    terminal.press_keys("m")
    terminal.wait_until("RUNS/S")


def test_a_node_stays_under_2000_series_and_keeps_its_fullest_map(keep, serve):
    programs = [keep(load_without_btf(f"many_{index}")) for index in range(150)]
    for index in range(300):
        keep(OwnedMap("hash", 100, f"roomy_{index}")).insert(range(10))
    keep(OwnedMap("hash", 1, "tiny_but_full")).insert([1])
    daemon = serve(*pods.get_arguments())
    daemon.wait_until("maps_over_cap")
    for program in programs:
        program.run(100)
    scrape = daemon.scrape()
    assert scrape.get_value("map_fill_ratio", map_name="tiny_but_full") == 1
    assert len(scrape.select("map_info")) == 31
    assert len(scrape.samples) < 2000
