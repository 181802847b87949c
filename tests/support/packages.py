"""The packages that `make packages` builds, and the checks that each must pass."""

import json
from typing import NamedTuple

from bpfstat import __version__
from tests.harness import CHECKOUT

from .daemon import Scrape, wait_until

CONFIG = "/etc/bpfstat/bpfstat.yml"


class Format(NamedTuple):
    """A package format, with the commands of docs/install.md. `{}` is the package's path."""

    pattern: str
    prefix: str
    install: str
    upgrade: str
    remove: str

    def find_file(self):
        paths = list(CHECKOUT.glob(f"dist/{self.pattern}"))
        assert paths, "run `make packages` first"
        return paths[0]


_APT = "apt-get -qq -o Dpkg::Use-Pty=0"
_EXTRACTED = "/tmp/bpfstat-*-linux-*"
_UNTAR = f"tar -xf {{}} -C /tmp; umask 077; {_EXTRACTED}/install"
FORMATS = {
    "deb": Format(
        f"bpfstat_{__version__}_*.deb",
        "/usr",
        f"{_APT} install {{}}",
        f"{_APT} install --reinstall {{}}",
        f"{_APT} remove bpfstat",
    ),
    # On Debian, rpm's database has neither glibc nor /bin/sh.
    "rpm": Format(
        f"bpfstat-{__version__}-1.*.rpm",
        "/usr",
        "rpm --upgrade --nodeps {}",
        "rpm --upgrade --replacepkgs --nodeps {}",
        "rpm --erase bpfstat",
    ),
    "tar": Format(
        f"bpfstat-{__version__}-linux-*.tar.gz",
        "/usr/local",
        _UNTAR,
        _UNTAR,
        f"{_EXTRACTED}/uninstall",
    ),
}

# Python's standard library is trimmed, and its libraries look for the host's data.
_IMPORT_ALL_SCRIPT = """
import ctypes, curses, importlib, pkgutil, ssl, bpfskel, bpfstat
for package in (bpfskel, bpfstat):
    for module in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)
bpfskel.native.get_libbpf(), ctypes.CDLL("libpfm.so.4"), curses.setupterm("xterm")
assert ssl.get_default_verify_paths().openssl_capath == "/etc/ssl/certs"
print(open("/proc/self/maps").read())
"""
_GLIBC = ("ld-", "libc.", "libc-", "libdl", "libm.", "libm-", "libpthread", "librt", "libutil")
# The package managers and group tools write their own databases, logs and backups.
_IGNORED_PATHS = (
    "/.job /tmp /var/cache /var/log /var/lib/apt /var/lib/dpkg /var/lib/rpm /root/.rpmdb "
    "/etc/group- /etc/gshadow- /etc/.pwd.lock"
)


def list_files(server):
    pruned = " -o ".join(f"-path {path}" for path in _IGNORED_PATHS.split())
    return set(server.run(f"find / -xdev '(' {pruned} ')' -prune -o -print").splitlines())


def check_contents(server, prefix):
    lib_directory = f"{prefix}/lib/bpfstat"
    assert server.run("bpfstat --version") == f"bpfstat {__version__}\n"
    assert server.run("getent group bpfstat").startswith("bpfstat:")
    assert "valid" in server.run(f"bpfstat serve --config {CONFIG} --check-config")
    server.run(f"""cd {prefix}
        grep -q '^ExecStart={prefix}/bin/bpfstat ' lib/systemd/system/bpfstat.service
        cd share
        ls man/man1/bpfstat.1 bash-completion/completions/bpfstat zsh/site-functions/_bpfstat
        ls fish/vendor_completions.d/bpfstat.fish doc/bpfstat/copyright
        ls doc/bpfstat/bundled/{{python,libbpf,libpfm,elfutils,openssl,numpy}}/*""")

    bad_permissions = (
        "! -user root -o ! -perm -o=r -o -type d ! -perm -o=x -o ! -type l -perm /go=w"
    )
    assert (
        server.run(f"find {lib_directory} {prefix}/bin/bpfstat /etc/bpfstat {bad_permissions}")
        == ""
    )
    sources, compiled = (
        server.run(f"find {lib_directory} -name '*.{suffix}' | wc -l") for suffix in ("py", "pyc")
    )
    assert sources == compiled

    maps = server.run(f"{lib_directory}/bin/python -IB <<'END'\n{_IMPORT_ALL_SCRIPT}\nEND")
    libraries = {line.split()[-1] for line in maps.splitlines() if ".so" in line}
    assert f"{lib_directory}/lib/libbpf.so.1" in libraries
    host_libraries = {
        path.rpartition("/")[2] for path in libraries if not path.startswith(lib_directory)
    }
    assert {name for name in host_libraries if not name.startswith(_GLIBC)} == set()


def check_serve_and_stat(server, target, command="bpfstat"):
    """Run `serve` and `stat` on a program that the test keeps busy."""
    server.run(f"{command} serve >/tmp/serve.log 2>&1 & echo $! >/tmp/serve.pid")
    try:
        wait_until(lambda: "serving http" in server.run("cat /tmp/serve.log"), 60)
        wait_until(
            lambda: Scrape(server.get("/metrics")).get_value(
                "program_runs_total", prog_id=target.id
            )
        )
    finally:
        print(server.run("cat /tmp/serve.log"))
    server.run("pid=$(cat /tmp/serve.pid); kill $pid; tail --pid=$pid -s 0.1 -f /dev/null")
    assert read_event_counts(server, f"{command} stat -b {target.id} --timeout 500")["runs"] > 0


def read_event_counts(server, stat_command):
    """Return the count of each event, or None if it was not counted."""
    lines = (line for line in server.run(f"{stat_command} -j").splitlines() if line.startswith("{"))
    values = {row["event"]: row["counter-value"] for row in map(json.loads, lines)}
    return {name: None if "<" in text else float(text) for name, text in values.items()}


def check_lifecycle(server, name, target):
    """Install, measure, upgrade and remove."""
    package = FORMATS[name]
    before, groups = list_files(server), server.run("cat /etc/group")
    path = server.upload(package.find_file())
    assert "systemctl enable --now bpfstat" in server.run(package.install.format(path))
    check_contents(server, package.prefix)
    check_serve_and_stat(server, target)
    top = "script -qec 'stty rows 24 cols 120; TERM=xterm bpfstat top -I 200 -n 2' /dev/null"
    assert "arithmetic" in server.run(f"sleep 3 | {top}")

    server.run(f"echo 'budget: 2' >{CONFIG}; {package.upgrade.format(path)}")
    assert server.run("bpfstat --version") == f"bpfstat {__version__}\n"
    server.run(package.remove)
    assert server.run(f"cat {CONFIG}") == "budget: 2\n"
    assert list_files(server) ^ before == {"/etc/bpfstat", CONFIG}
    assert server.run("cat /etc/group") == groups
    if name == "deb":
        server.run(f"{_APT} purge bpfstat")
        assert list_files(server) == before
