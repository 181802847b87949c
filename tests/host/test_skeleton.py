"""The layer over libbpf."""

import subprocess
import sys

import pytest

from bpfskel.skeleton import get_struct_layout
from bpfskel.verifier import LoadError
from bpfstat.collectors.accumulators import get_max_filters
from bpfstat.config.filters import MAX_COMPARISONS, MAX_FILTERS
from bpfstat.config.scale import BUCKETS, Scale
from tests.support import targets


def test_a_verifier_failure_reports_the_cause_without_libbpf_output(capfd):
    with pytest.raises(LoadError, match=r"invalid mem access 'map_value_or_null'$") as error:
        targets.load("reads_null")
    assert len(str(error.value)) < 600
    assert capfd.readouterr() == ("", "")


def test_libbpf_logs_at_debug_level():
    command = [sys.executable, "-m", "bpfstat", "list", "--log.level", "debug"]
    assert "libbpf: " in subprocess.run(command, capture_output=True, text=True).stderr


def test_layouts_come_from_the_objects():
    scale = get_struct_layout("probe", "scale")
    assert (scale.names, scale.itemsize) == (Scale._fields, 16)
    assert get_struct_layout("probe", "accumulator")["buckets"].shape == (BUCKETS,)


def test_the_limits_on_filters_are_those_of_the_probe():
    assert get_max_filters() == 2 * MAX_FILTERS
    assert get_struct_layout("probe", "filter")["comparisons"].shape == (MAX_COMPARISONS,)
