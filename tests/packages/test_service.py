"""The packaged unit runs under each Debian's own systemd and kernel."""

import json

import pytest

from bpfstat import __version__
from tests.harness import CHECKOUT
from tests.harness.cache import ensure_cached, run_command
from tests.support import servers
from tests.support.daemon import Scrape, wait_until
from tests.support.packages import CONFIG, FORMATS, read_event_counts

from . import build_root

pytestmark = pytest.mark.timeout(1800)

RELEASE_0_1_0 = "043878a"
MEMBER, OUTSIDER = (
    f"setpriv --init-groups --reuid={n} --regid={n}" for n in ("member", "outsider")
)


def get_unit_property(server, name):
    return server.run(f"systemctl show --value --property={name} bpfstat").strip()


def check_member_access(server):
    # Emulation makes a probe so expensive that the default budget may refuse it.
    server.run(f"""
        echo 'budget: 100' >>{CONFIG}; systemctl reload bpfstat
        useradd --user-group --groups bpfstat member; useradd --user-group outsider
        systemd-run --quiet --unit=agent bpfstat demo""")

    def find_demo_programs():
        programs = json.loads(server.run(f"{MEMBER} bpfstat list --json"))
        return [
            program
            for program in programs
            if program["name"] == "demo_checksum" and program["owner"]
        ]

    (program,) = wait_until(find_demo_programs, 120)
    assert program["owner"] == "agent.service"
    counts = read_event_counts(
        server, f"{MEMBER} bpfstat stat -b demo_checksum -e runs,page-faults --timeout 3000"
    )
    assert counts["runs"] > 0
    assert counts["page-faults"] == 0  # Only a probe counts events.
    assert "flows" in server.run(f"{MEMBER} bpfstat maps")
    assert "demo_checksum" in server.run(f"{MEMBER} bpfstat top -n 1")
    assert "p99" in server.run(f"{MEMBER} bpfstat latency -b demo_checksum --timeout 3000")
    assert "demo.bpf.c:" in server.run(f"{MEMBER} bpfstat profile --timeout 5000")
    assert "group" in server.run(f"{OUTSIDER} bpfstat list", status=1)
    assert Scrape(server.get("/metrics")).get_value("program_runs_total", prog_id=program["id"])
    server.run("systemctl stop agent")


@pytest.mark.parametrize(
    ("suite", "kernel", "name"),
    [("bullseye", "5.10", "deb"), ("bookworm", "6.1", "tar"), ("trixie", "6.12", "rpm")],
)
def test_the_service_lifecycle_on_qemus_default_cpu(suite, kernel, name, keep):
    server, package = (
        keep(servers.start_guest(build_root(suite), kernel, cpu_model="qemu64")),
        FORMATS[name],
    )
    server.run("! grep -q sse4_2 /proc/cpuinfo")
    path = server.upload(package.find_file())
    server.run(package.install.format(path))
    assert get_unit_property(server, "ActiveState") == "inactive"
    server.run("systemctl enable --now bpfstat")
    exporter = server.run("cat $(grep -lx bpfstat-export /proc/[0-9]*/comm | sed s/comm/status/)")
    assert "\nUid:\t65534\t" in exporter
    check_member_access(server)

    pid = get_unit_property(server, "MainPID")
    server.run(f"echo 'web: {{telemetry_path: /kept}}' >{CONFIG}; {package.upgrade.format(path)}")
    assert get_unit_property(server, "MainPID") not in (pid, "0"), server.run(
        "journalctl --unit=bpfstat"
    )
    assert "bpfstat_build_info" in server.get("/kept")
    assert "Failed with result" not in (journal := server.run("journalctl --unit=bpfstat")), journal
    assert (get_unit_property(server, "UnitFileState"), get_unit_property(server, "NRestarts")) == (
        "enabled",
        "0",
    )
    server.run(f"{MEMBER} bpfstat list")

    server.run(package.remove)
    assert (get_unit_property(server, "LoadState"), get_unit_property(server, "ActiveState")) == (
        "not-found",
        "inactive",
    )
    assert server.run("find /etc/systemd /run/ -name '*bpfstat*'") == ""
    assert server.run("getent group bpfstat").endswith(":member\n")


def _install_0_1_0(work_directory):
    """Return an archive of the files that `make install` of 0.1.0 installs."""
    source, staged = work_directory / "source", work_directory / "staged"
    run_command("git", "clone", "--no-checkout", CHECKOUT, source)
    run_command("git", "checkout", RELEASE_0_1_0, cwd=source)
    make = ("env", "-u", "PYTHONPATH", "make", "-C", source, "install")
    run_command(*make, f"DESTDIR={staged}", "SELECT=demo_router")
    run_command("tar", "-cf", work_directory / "all.tar", "-C", staged, "etc/bpfstat", "usr/local")
    return work_directory / "all.tar"


@pytest.mark.parametrize("name", ["deb", "tar"])
def test_the_upgrade_from_0_1_0(name, keep):
    old_archive = ensure_cached("installed-0.1.0.tar", _install_0_1_0)
    server, package = keep(servers.start_guest(build_root("bookworm"), "6.1")), FORMATS[name]
    server.run(f"""
        tar -xf {server.upload(old_archive)} -C /
        systemctl daemon-reload; systemctl enable --now bpfstat""")
    assert Scrape(server.get("/metrics")).get_value("build_info", version="0.1.0")
    settings = server.run(f"cat {CONFIG}")

    install = package.install.format(server.upload(package.find_file()))
    if name == "deb":
        refusal = server.run(f"! {install}").splitlines()
        steps = "\n".join(line.strip() for line in refusal if line.startswith("    "))
        assert steps in (CHECKOUT / "docs/install.md").read_text()
        server.run(f"{steps}\ncd /; {install}; systemctl enable --now bpfstat")
        assert server.run("find /usr/local -name '*bpfstat*'") == ""
    else:
        server.run(install)
    assert Scrape(server.get("/metrics")).get_value("build_info", version=__version__)
    assert server.run(f"cat {CONFIG}") == settings
    check_member_access(server)
