"""Profiles as `go tool pprof` and Chromium read them."""

import html
import json
import re
import subprocess

from bpfstat.render import pprof
from bpfstat.render.flame_graph import render_html
from tests.support.profiles import run_go_pprof
from tests.unit.test_profile_formats import HOSTILE, PARSE, make_balancer, make_profile


def test_go_reads_pprof():
    encoded = pprof.encode_profile(make_profile(make_balancer()))
    top = run_go_pprof(encoded, "-top", "-unit=ms")
    assert "Duration: 10s, Total samples = 1000ms (10.00%)" in top
    assert re.search(r"600ms 60.00% .* jhash\n", top)
    assert re.search(r"100ms 10.00% .* 700ms 70.00%  ct.h:20 entry = lookup\(&flows, key\);\n", top)
    assert re.search(
        r"800 80.00%  lb /src/lb.c:10\n", run_go_pprof(encoded, "-top", "-lines", "-sample_index=0")
    )
    assert "cpu/nanoseconds" in run_go_pprof(pprof.encode_profile(make_profile()), "-raw")


_INTERACTION_SCRIPT = """<script>
const frames = () => [...document.querySelectorAll("#graph button")];
const frame = name => frames().find(each => each.textContent.startsWith(name));
const width = name => frame(name) && Math.round(100 * frame(name).offsetWidth / graph.offsetWidth);
const seen = {before: width("map:flows"), names: frames().map(each => each.textContent)};
frame("track").click();
seen.zoomed = [width("track"), width("map:flows"), width("lb ")];
search.value = "FLOWS";
search.dispatchEvent(new Event("input"));
seen.matched = [matched.textContent, document.querySelectorAll(".match").length];
reset.click();
seen.after = width("map:flows");
seen.safe = [document.title, document.images.length];
document.body.textContent = JSON.stringify(seen);
</script>"""


def test_the_flame_graph_zooms_and_searches_in_chromium(tmp_path):
    page = tmp_path / "page.html"
    page.write_text(
        render_html(make_profile(make_balancer(parse=PARSE._replace(text=HOSTILE))))
        + _INTERACTION_SCRIPT
    )
    # Chromium cannot use its sandbox as root, and must not access the network.
    flags = "--headless --no-sandbox --disable-gpu --disable-background-networking --dump-dom"
    command = ["chromium", *flags.split(), "--host-resolver-rules=MAP * ~NOTFOUND"]
    command += [f"--user-data-dir={tmp_path}", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    observed = json.loads(html.unescape(re.search("<body>(.*)</body>", dom, re.S)[1]))
    assert "lb.c:7 " + HOSTILE.replace("\x1b", r"\x1b") in observed.pop("names")
    assert observed == {
        "before": 60,
        "zoomed": [100, 75, 100],
        "matched": ["Matched: 70.0% of all", 2],
        "after": 60,
        "safe": ["bpfstat profile", 0],
    }
