"""Unpacks Debian packages of any suite and architecture with a private apt."""

import getpass
import os
import re

from . import HarnessError
from .cache import run_command

KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


class PackageNotFoundError(HarnessError):
    """The mirror responds, but does not have the package."""


def get_mirror():
    """Return DEBIAN_MIRROR, or else this machine's Debian mirror, or else Debian's own."""
    if mirror := os.environ.get("DEBIAN_MIRROR"):
        return mirror.rstrip("/")
    uris = run_command("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian")
    return next(iter(uris.split()), "http://deb.debian.org/debian").rstrip("/")


def unpack_packages(work_directory, suite, arch, packages, dependencies=None):
    """Return a tree of the packages, and of the dependencies that match a regular expression."""
    apt = _configure_private_apt(work_directory, suite, arch)
    run_command(*apt, "--error-on=any", "update")
    try:
        if dependencies:
            plan = run_command(*apt, "--simulate", "install", *packages)
            required = re.findall(r"^Inst (\S+)", plan, re.MULTILINE)
            packages = [name for name in required if re.match(dependencies, name)]
        run_command(*apt, "download", *packages, cwd=work_directory)
    except HarnessError as error:
        if re.search(r"Unable to locate package|no installation candidate| 404 ", str(error)):
            raise PackageNotFoundError(
                f"the mirror's {suite} does not serve {' '.join(packages)}"
            ) from error
        raise
    for deb in work_directory.glob("*.deb"):
        run_command("dpkg", "--extract", deb, work_directory / "tree")
    return work_directory / "tree"


def _configure_private_apt(state, suite, arch):
    for directory in ("lists/partial", "archives/partial", "none"):
        (state / directory).mkdir(parents=True)
    (state / "status").touch()
    mirror = get_mirror()
    sources = {suite: mirror}
    if suite != "sid":
        sources[f"{suite}-security"] = f"{mirror}-security"
    (state / "sources.list").write_text(
        "".join(f"deb [signed-by={KEYRING}] {uri} {name} main\n" for name, uri in sources.items())
    )
    (state / "apt.conf").write_text(f"""
        #clear APT::Architectures;
        #clear APT::Default-Release;
        #clear APT::Update::Post-Invoke;
        #clear APT::Update::Post-Invoke-Success;
        #clear Acquire::IndexTargets::deb::DEP-11;
        Dir::State "{state}";
        Dir::State::status "{state}/status";
        Dir::Cache "{state}";
        Dir::Etc::sourcelist "{state}/sources.list";
        Dir::Etc::sourceparts "{state}/none";
        Dir::Etc::preferencesparts "{state}/none";
        APT::Architecture "{arch}";
        APT::Install-Recommends "false";
        APT::Sandbox::User "{getpass.getuser()}";
        Acquire::Languages "none";
        Acquire::Retries "3";
        Acquire::Check-Valid-Until "false";
    """)
    return ("apt-get", "-qq", "-c", state / "apt.conf")
