"""Each format works in clean roots, on the host's kernel."""

import shutil

import pytest

from tests.harness import CHECKOUT
from tests.harness.cache import run_command
from tests.support import packages, servers
from tests.support.packages import FORMATS
from tests.support.traffic import Traffic

from . import SUITES, build_root

pytestmark = pytest.mark.timeout(900)


@pytest.fixture
def target(load, keep):
    program = load("arithmetic")
    keep(Traffic(program, pause=0.01))
    return program


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("suite", SUITES)
def test_the_package_lifecycle(suite, name, target, keep):
    packages.check_lifecycle(keep(servers.start_chroot(build_root(suite))), name, target)


def test_glibc_2_28_alone_is_enough(target, keep, tmp_path):
    (sysroot,) = CHECKOUT.glob("build/packages/conda/*/sysroot")
    libraries = shutil.make_archive(tmp_path / "glibc", "tar", sysroot / "lib64")
    server = keep(servers.start_chroot(build_root("trixie")))
    server.run(f"""
        mkdir -p /old/{{dev,lib64,proc,run,sys}}
        tar -xf {server.upload(tmp_path / libraries)} -C /old/lib64
        for directory in dev proc sys; do mount --rbind /$directory /old/$directory; done
        tar -xf {server.upload(FORMATS["tar"].find_file())} -C /tmp
        DESTDIR=/old PREFIX=/usr /tmp/bpfstat-*/install""")
    assert "release version 2.28" in server.run("chroot /old /lib64/libc.so.6")
    packages.check_serve_and_stat(server, target, "chroot /old bpfstat")


def test_the_tarball_runs_from_any_directory_without_installing(target, keep):
    server = keep(servers.start_chroot(build_root("trixie")))
    server.run(f"""
        mkdir '/opt/my tools'
        tar -xf {server.upload(FORMATS["tar"].find_file())} -C '/opt/my tools' --strip-components=1
        ln -s '/opt/my tools/bin/bpfstat' /usr/local/bin""")
    packages.check_serve_and_stat(server, target)


@pytest.mark.parametrize(("name", "verify"), [("deb", "dpkg --verify"), ("rpm", "rpm -V --nodeps")])
def test_a_package_and_the_installer_do_not_overwrite_each_other(name, verify, keep):
    server = keep(servers.start_chroot(build_root("trixie")))
    install = FORMATS[name].install.format(server.upload(FORMATS[name].find_file()))
    server.run(FORMATS["tar"].install.format(server.upload(FORMATS["tar"].find_file())))
    before = packages.list_files(server)
    assert "bpfstat is already in /usr/local" in server.run(f"! {install}")
    assert packages.list_files(server) == before

    server.run(f"{FORMATS['tar'].remove}; {install}")
    assert "remove bpfstat's package" in server.run("PREFIX=/usr /tmp/bpfstat-*/install", status=1)
    assert server.run(f"{verify} bpfstat") == ""


def test_the_packages_require_only_glibc_and_provide_only_bpfstat():
    assert (
        run_command("dpkg", "--field", FORMATS["deb"].find_file(), "Depends") == "libc6 (>= 2.28)\n"
    )
    requires, provides = (
        run_command("rpm", "-qp", option, FORMATS["rpm"].find_file()).splitlines()
        for option in ("--requires", "--provides")
    )
    assert {entry for entry in requires if not entry.startswith("rpmlib(")} == {
        "/bin/sh",
        "glibc >= 2.28",
    }
    assert {entry.split()[0].split("(")[0] for entry in provides} == {"bpfstat"}
