"""Every installation method gives a bpfstat that works outside the checkout."""

import json
import subprocess
import sys

import pytest

import bpfstat
from tests.harness import CHECKOUT, machine

pytestmark = pytest.mark.timeout(400)

OPEN_ALL_AND_LOAD_ONE = """
import sys
from bpfskel.skeleton import OBJECTS, Skeleton

assert OBJECTS.is_relative_to(sys.prefix), OBJECTS
for path in sorted(OBJECTS.iterdir()):
    with Skeleton(path.name.removesuffix(".bpf.o")):
        print(path.name)
with Skeleton("empty") as skeleton:
    skeleton.load()
"""


def run_command(*command, cwd="/"):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """The working tree as a new repository, without build artifacts."""
    directory = tmp_path_factory.mktemp("clone")
    run_command("git", "init", directory)
    git = (
        "git",
        f"--git-dir={directory}/.git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@test",
    )
    run_command(*git, f"--work-tree={CHECKOUT}", "add", "--all", cwd=CHECKOUT)
    run_command(*git, "commit", "--no-verify", "--no-gpg-sign", "--message=Test", cwd=directory)
    run_command(*git, "checkout", "--", ".", cwd=directory)
    return directory


@pytest.fixture(scope="module")
def sources(clone, tmp_path_factory):
    dist = tmp_path_factory.mktemp("dist")
    run_command(sys.executable, "-m", "build", "--outdir", dist, clone)
    (sdist,), (wheel,) = dist.glob("*.tar.gz"), dist.glob("*-py3-none-any.whl")
    return {"checkout": clone, "git": f"git+file://{clone}", "sdist": sdist, "wheel": wheel}


@pytest.mark.parametrize("source", ["checkout", "git", "sdist", "wheel"])
def test_an_install_works(sources, source, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    if source == "wheel":
        monkeypatch.setenv("CLANG", "no-such-clang")
    run_command(sys.executable, "-m", "venv", "--without-pip", tmp_path)
    python, command = tmp_path / "bin/python", tmp_path / "bin/bpfstat"
    pip = (sys.executable, "-m", "pip", "--python", python)
    run_command(*pip, "install", "--no-compile", sources[source])

    expected = sorted(f"{path.stem}.o" for path in CHECKOUT.glob("bpf_src/*.bpf.c"))
    assert run_command(python, "-c", OPEN_ALL_AND_LOAD_ONE).split() == expected
    assert bpfstat.__version__ in run_command(command, "--version")
    assert bpfstat.__version__ in run_command(python, "-m", "bpfstat", "--version")
    assert isinstance(json.loads(run_command(command, "list", "--json")), list)


def test_objects_contain_btf_but_no_dwarf_or_build_path(clone, tmp_path):
    run_command("make", "objects", f"OBJECT_DIR={tmp_path}", cwd=clone)
    images = [path.read_bytes() for path in tmp_path.iterdir()]
    assert images
    for image in images:
        assert b".BTF" in image
        assert b".debug_info" not in image
        assert bytes(clone) not in image


def test_a_missing_compiler_is_named(clone, monkeypatch):
    monkeypatch.setenv("CLANG", "no-such-clang")
    command = [sys.executable, "-m", "pip", "wheel", "--no-deps", clone]
    result = subprocess.run(command, cwd=clone.parent, capture_output=True, text=True)
    assert result.returncode != 0
    assert "no-such-clang is not installed" in result.stderr
    assert "apt install clang" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.slow
def test_numpy_is_refused_only_when_needed_on_a_cpu_without_x86_64_v2():
    result_path = CHECKOUT / "tests/released/0.1.0/plain.json"
    script = f"bpfstat compare {result_path} {result_path} >/dev/null; echo $?; bpfstat list"
    status, output = machine.run_in_guest("6.12", ["sh", "-c", script], cpu_model="qemu64")
    assert output.startswith("0\nbpfstat: the installed NumPy needs x86-64-v2")
    assert status == 1
