"""A server is a clean Debian root without a network, as a chroot or as a guest."""

import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from tests.harness import debian, machine
from tests.harness.cache import ensure_cached, run_command
from tests.harness.guests import GUESTS

# Runs each script that the host writes to /.job.
_RUNNER_SCRIPT = """
mkdir -p /tmp && chmod 1777 /tmp
while :; do
    if [ -e /.job/script ]; then
        mv /.job/script /.job/running
        env -i PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin HOME=/root \\
            bash -e /.job/running >/.job/reply 2>&1
        echo $? >/.job/code
    fi
    sleep 0.2
done
"""
# rpm 4.20 runs its scripts only where / is a mount point.
_CHROOT_SCRIPT = """
ip link set lo up
mount --bind "$0" "$0"
mount -t proc proc "$0/proc"
mount -t sysfs sysfs "$0/sys"
mount -t cgroup2 cgroup2 "$0/sys/fs/cgroup"
mount -t devpts -o ptmxmode=666 devpts "$0/dev/pts"
mount -t tmpfs tmpfs "$0/run"
exec chroot "$0" sh -c "$1"
"""


class Server:
    def __init__(self, instance):
        self._machine = instance

    def upload(self, path):
        """Return the copy's path on the server."""
        shutil.copy(path, self._machine.job)
        return f"/.job/{path.name}"

    def run(self, script, status=0, seconds=400):
        """Run a script with `bash -e` as root, and return its stdout and stderr together."""
        job, deadline = self._machine.job, time.monotonic() + seconds
        (job / "code").write_text("")
        (job / "script.new").write_text(script)
        (job / "script.new").rename(job / "script")
        while not (code := self._machine.read("code")):
            assert self._machine.poll_running(), f"the server stopped during: {script}"
            assert time.monotonic() < deadline, f"the server did not finish: {script}"
        reply = self._machine.read("reply")
        assert int(code) == status, f"{script}\n{reply}"
        return reply

    def get(self, path):
        """Return the daemon's response body for `path`. A clean root has no curl."""
        request = rf"printf 'GET {path} HTTP/1.0\r\nHost: localhost\r\n\r\n' >&3"
        response = self.run(f"exec 3<>/dev/tcp/127.0.0.1/10435; {request}; cat <&3")
        headers, _, body = response.partition("\r\n\r\n")
        assert " 200 " in headers, response
        return body


def build_clean_root(suite, *packages):
    def build_root(directory):
        options = ("--variant=apt", f"--keyring={debian.KEYRING}")
        options += ('--aptopt=Acquire::Check-Valid-Until "false"',)
        options += (f"--include={','.join(packages)}",)
        directory.chmod(0o755)
        run_command(
            "unshare",
            "--mount",
            "mmdebstrap",
            *options,
            suite,
            directory / "root",
            debian.get_mirror(),
        )
        return directory / "root"

    return ensure_cached("-".join(("root", suite, *packages)), build_root)


@contextmanager
def start_chroot(root):
    """Start a server in a copy of `root`. Its processes and mounts are removed on exit."""
    with tempfile.TemporaryDirectory() as directory:
        copy = Path(directory, "root")
        run_command("cp", "-a", root, copy)
        (copy / ".job").mkdir()
        unshare = ("unshare", "--mount", "--net", "--pid", "--kill-child")
        command = (
            "setpriv",
            "--pdeathsig=KILL",
            *unshare,
            "sh",
            "-ec",
            _CHROOT_SCRIPT,
            copy,
            _RUNNER_SCRIPT,
        )
        with subprocess.Popen(command, stdin=subprocess.DEVNULL) as process:
            try:
                yield Server(machine.Machine(process, copy / ".job"))
            finally:
                process.kill()


@contextmanager
def start_guest(root, name, **overrides):
    """Boot guest `name` on `root`, with that root's systemd as PID 1."""
    guest = replace(GUESTS[name], root=root, systemd=True, cpus=2, offline=0, **overrides)
    with machine.boot_guest(guest, ["sh", "-c", _RUNNER_SCRIPT], cwd="/") as instance:
        try:
            yield Server(instance)
        finally:
            print(instance.read_log_tail())
        assert not machine.has_kernel_error(instance.read("console"))
