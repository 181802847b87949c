"""`make install` and `make uninstall`, into temporary directories."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from bpfstat.cli.main import COMMANDS, build_parser
from bpfstat.config.daemon import load_config
from tests.harness import CHECKOUT

pytestmark = pytest.mark.timeout(400)


def run_command(*command, status=0, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout + result.stderr


def run_make(target, destdir, status=0, **variables):
    assignments = [f"{name}={value}" for name, value in variables.items()]
    return run_command(
        "make",
        "-C",
        CHECKOUT,
        target,
        f"DESTDIR={destdir}",
        *assignments,
        status=status,
        umask=0o077,
    )


def list_files(directory):
    return {path for path in directory.rglob("*") if not path.is_dir()}


def test_install_upgrade_and_uninstall(tmp_path):
    prefix, stage = tmp_path / "opt", tmp_path / "a stage"
    staged = stage / prefix.relative_to("/")
    groups = Path("/etc/group").read_text()
    run_make("install", stage, PREFIX=prefix, SELECT="xdp_lb,*_egress")
    assert not prefix.exists()
    assert Path("/etc/group").read_text() == groups
    assert all(path.stat().st_mode & 0o004 for path in staged.rglob("*"))
    staged.rename(prefix)  # as a package manager would
    command, config = prefix / "bin/bpfstat", prefix / "etc/bpfstat/bpfstat.yml"
    assert "valid" in run_command(command, "serve", "--config", config, "--check-config", cwd="/")
    rules = load_config(
        build_parser().parse_args(["serve", f"--config={config}"])
    ).measurement.rules
    assert [selector.text for rule in rules for selector in rule.selectors] == [
        "xdp_lb",
        "*_egress",
    ]
    assert list(prefix.glob("lib/bpfstat/lib/*/site-packages/bpfstat/render/landing.html"))

    unit, man_directory = prefix / "lib/systemd/system/bpfstat.service", prefix / "share/man/man1"
    assert f"ExecStart={command} serve --config {config}\n" in unit.read_text()
    assert run_command("systemd-analyze", "verify", "--man=no", unit) == ""
    report = run_command("systemd-analyze", "security", "--offline=true", unit)
    assert float(re.search(r"exposure level .*: ([\d.]+)", report)[1]) <= 3.5
    manual = (man_directory / "bpfstat.1").read_text()
    assert all(f"bpfstat {name}" in manual for name in ("serve", "list", r"serve \-b"))
    script = f"""source {prefix}/share/bash-completion/completions/bpfstat
        COMP_WORDS=(bpfstat "$@") COMP_CWORD=$#; _shtab_bpfstat; echo ${{COMPREPLY[@]}}"""
    assert run_command("bash", "-c", script, "bash", "serve", "--web.t") == "--web.telemetry-path\n"
    assert {"serve", "list"} <= set(run_command("bash", "-c", script, "bash", "").split()) & set(
        COMMANDS
    )

    prefix.rename(staged)
    config, stale = staged / "etc/bpfstat/bpfstat.yml", staged / "lib/bpfstat/stale"
    config.write_text("budget: 2\n")
    stale.touch()
    assert "SELECT had no effect" in run_make("install", stage, PREFIX=prefix, SELECT="all")
    assert (config.read_text(), stale.exists()) == ("budget: 2\n", False)
    run_make("uninstall", stage, PREFIX=prefix)
    assert list_files(stage) == {config}


@pytest.mark.parametrize(
    ("variables", "message"),
    [({"SELECT": "type:xdpp"}, "did you mean 'xdp'"), ({"PREFIX": "a b"}, "absolute path")],
)
def test_an_invalid_variable_installs_nothing(tmp_path, variables, message):
    output = run_make("install", tmp_path, status=2, **variables)
    assert message in output
    assert "Traceback" not in output
    assert os.listdir(tmp_path) == []


def test_a_directory_that_the_installer_did_not_create_is_preserved(tmp_path):
    foreign_file = tmp_path / "usr/local/lib/bpfstat/theirs"
    foreign_file.parent.mkdir(parents=True)
    foreign_file.touch()
    assert "not made by" in run_make("install", tmp_path, status=2)
    run_make("uninstall", tmp_path)
    assert list_files(tmp_path) == {foreign_file}


@pytest.mark.parametrize("target", ["install", "packages"])
@pytest.mark.parametrize("python", ["/no/such/python", "/bin/false"])
def test_a_missing_python_is_named(tmp_path, target, python):
    output = run_make(target, tmp_path, status=2, PYTHON=python)
    assert f"needs Python 3.15 or later, and {python} is older or missing" in output
    assert os.listdir(tmp_path) == []


def test_a_python_that_the_service_cannot_read_is_refused(tmp_path):
    home, stage = tmp_path / "python", tmp_path / "stage"
    python = home / Path(sys.executable).resolve().relative_to(Path(sys.base_prefix).resolve())
    home.mkdir()
    script = f"""mount --bind {sys.base_prefix} {home}
        make -C {CHECKOUT} install PYTHON={python} DESTDIR={stage}"""
    output = run_command("unshare", "--mount", "sh", "-ec", script, status=2)
    assert f"The service could not read the Python in {home}" in output
    assert not stage.exists()
