"""The harness must fail each test of a small suite of faulty tests."""

import os
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from tests.harness import CHECKOUT, HarnessError, machine

pytestmark = pytest.mark.timeout(400)

CONFTEST = """
from tests.harness import batch
from tests.harness.guests import GUESTS, Guest

pytest_plugins = ["tests.harness.plugin"]
batch._GRACE_SECONDS = 15
GUESTS["withdrawn"] = Guest("withdrawn", "0.0.1", optional=True)
GUESTS["required"] = Guest("required", "0.0.1")
"""

GUEST_TESTS = """
import os, signal, subprocess, time
import pytest

def test_clean(guest):
    assert guest == "6.12"
    time.sleep(0.3)

def test_wrong():
    assert 6 * 9 == 42

def test_descriptor():
    os.open("/etc/passwd", os.O_RDONLY)

def test_map():
    command = "bpftool map create /sys/fs/bpf/m type array key 4 value 4 entries 1 name m"
    subprocess.run(command.split(), check=True)

def test_oops():
    with open("/dev/kmsg", "w") as log:
        log.write("<4>WARNING: CPU: 0 PID: 1 at made/up.c:1\\n")

def test_after_oops():
    pass

def test_skip():
    pytest.skip("not today")

@pytest.mark.timeout(1)
def test_hang():
    time.sleep(1000)

def test_death():
    os._exit(0)

def test_after_death():
    assert not os.path.exists("/sys/fs/bpf/m")

@pytest.mark.timeout(1)
def test_freeze():
    os.kill(os.getpid(), signal.SIGSTOP)

@pytest.mark.guests("withdrawn", "required")
def test_kernel():
    pass
"""

HOST_TESTS = """
import os
import pytest

def test_host_descriptor():
    os.open("/etc/passwd", os.O_RDONLY)

@pytest.mark.skipif(True, reason="not today")
def test_host_skip():
    pass
"""


def run_pytest(directory, *arguments):
    return subprocess.run(
        [sys.executable, "-m", "pytest", *arguments],
        cwd=directory,
        env=os.environ | {"PYTHONPATH": str(CHECKOUT)},
        capture_output=True,
        text=True,
    )


def write_suite(directory, files):
    for name, text in {"pytest.ini": "", "conftest.py": CONFTEST, **files}.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(text)
    return directory


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    files = {"guest/test_inside.py": GUEST_TESTS, "host/test_outside.py": HOST_TESTS}
    return write_suite(tmp_path_factory.mktemp("suite"), files)


@pytest.fixture(scope="module")
def cases(suite):
    result = run_pytest(suite, "--junitxml=results.xml")
    assert result.returncode == pytest.ExitCode.TESTS_FAILED, result.stdout + result.stderr
    elements = ElementTree.parse(suite / "results.xml").iter("testcase")
    return {case.get("name"): case for case in elements}


@pytest.mark.parametrize("name", ["test_clean", "test_after_oops", "test_after_death"])
@pytest.mark.slow
def test_valid_tests_pass_among_faulty_ones(cases, name):
    assert [outcome.text for outcome in cases[f"{name}[6.12]"]] == []


@pytest.mark.slow
def test_the_duration_is_measured_in_the_guest(cases):
    assert float(cases["test_clean[6.12]"].get("time")) >= 0.3


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("test_wrong[6.12]", "assert (6 * 9) == 42"),
        ("test_descriptor[6.12]", "leaked: descriptor"),
        ("test_map[6.12]", "leaked: BPF map"),
        ("test_oops[6.12]", "made/up.c"),
        ("test_skip[6.12]", "Unexpected skip"),
        ("test_hang[6.12]", "time.sleep(1000)"),
        ("test_death[6.12]", "during this test"),
        ("test_freeze[6.12]", "during this test"),
        ("test_kernel[required]", "does not serve"),
        ("test_host_descriptor", "leaked: descriptor"),
        ("test_host_skip", "Unexpected skip"),
    ],
)
@pytest.mark.slow
def test_faulty_tests_fail_with_the_cause(cases, name, message):
    (outcome,) = cases[name]
    assert outcome.tag in ("failure", "error")
    assert message in outcome.text


@pytest.mark.slow
def test_an_unavailable_optional_kernel_is_skipped_with_a_reason(cases):
    (outcome,) = cases["test_kernel[withdrawn]"]
    assert outcome.tag == "skipped"
    assert "does not serve linux-image-0.0.1-amd64" in outcome.text


def test_the_guest_flag_filters_tests(suite):
    output = run_pytest(suite, "guest", "--collect-only", "-q", "--guest=required").stdout
    assert [line for line in output.splitlines() if "::" in line] == [
        "guest/test_inside.py::test_kernel[required]"
    ]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("pytest.importorskip('absent')", "Unexpected skip"),
        ("@pytest.mark.guests('6.99')\ndef test_it(): pass", "choose from all, 6.12"),
    ],
)
def test_a_module_cannot_be_skipped_silently(tmp_path, source, message):
    result = run_pytest(write_suite(tmp_path, {"guest/test_it.py": f"import pytest\n{source}"}))
    assert result.returncode == pytest.ExitCode.INTERRUPTED
    assert message in result.stdout


@pytest.mark.slow
def test_a_command_returns_its_output_and_status():
    script = "cat /sys/devices/system/cpu/possible; echo é >&2; exit 7"
    assert machine.run_in_guest("arm64", ["sh", "-c", script], cpus=1) == (7, "0\né\n")


@pytest.mark.slow
def test_a_command_that_times_out_is_an_error():
    with pytest.raises(HarnessError, match="did not finish in 1 s"):
        machine.run_in_guest("6.12", ["sleep", "1000"], timeout=1)
