"""Programs that are loaded and unloaded at the maximum rate, during scrapes."""

import threading
from collections import deque

import pytest

from bpfskel import loaded
from tests.support import soak, targets
from tests.support.daemon import wait_until

pytestmark = pytest.mark.exclusive

MAX_PROGRAMS = 200


@soak.extended_timeout
def test_resource_usage_returns_to_the_baseline(load, serve):
    steady, daemon = (
        load("work_1000"),
        serve("-b", "work_*", "-I", 50, "--max-programs", MAX_PROGRAMS),
    )
    pid, done, missing = daemon.process.pid, threading.Event(), []

    def churn_programs(cycles):
        """Keep each program loaded for 100 cycles, so that the daemon discovers most of them."""
        programs = deque()
        for _ in cycles:
            programs.append(targets.load("work_0"))
            programs[-1].run()
            if len(programs) > 100:
                programs.popleft().close()
        for program in programs:
            program.close()

    def scrape_until_done():
        while not done.wait(0.05):
            if f'runs_total{{prog_id="{steady.id}"' not in daemon.fetch():
                missing.append(True)

    def scrape_if_settled():
        scrape = daemon.scrape()
        return not scrape.select("program_memory_bytes", prog_name="work_0") and scrape

    daemon.wait_until("program_info", prog_id=steady.id)
    scraper = threading.Thread(target=scrape_until_done)
    scraper.start()
    try:
        churn_programs(range(2000))
        before, log = wait_until(scrape_if_settled), daemon.log
        fd_count, map_count = (
            soak.count_descriptors(pid),
            len(list(loaded.iter_ids(loaded.ObjectKind.MAP))),
        )
        # The allocator occasionally allocates a new arena, but a leak shows in every round.
        rss_bytes = [before.get_value("process_resident_memory_bytes")]
        for _ in range(5):
            churn_programs(soak.iter_rounds(10_000, 200_000))
            rss_bytes.append(
                wait_until(scrape_if_settled).get_value("process_resident_memory_bytes")
            )
            if rss_bytes[-1] - rss_bytes[-2] < 1 << 20:
                break
    finally:
        done.set()
        scraper.join()
    after = wait_until(scrape_if_settled)

    assert not missing
    assert daemon.log == log
    # Unloaded programs keep their series temporarily, but only up to --max-programs.
    assert len(after.select("program_info")) <= MAX_PROGRAMS + 1
    wait_until(lambda: soak.count_descriptors(pid) <= fd_count)
    wait_until(lambda: len(list(loaded.iter_ids(loaded.ObjectKind.MAP))) <= map_count)
    assert rss_bytes[-1] - rss_bytes[-2] < 1 << 20, rss_bytes
