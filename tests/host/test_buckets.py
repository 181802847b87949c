"""The BPF code and `Scale` assign a duration to the same bucket."""

from collections import Counter
from contextlib import contextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bpfskel.maps import Map
from bpfskel.skeleton import Skeleton, get_struct_layout
from bpfstat.config.scale import NANOSECONDS, Scale
from bpfstat.model.histogram import Histogram
from tests.support.targets import PROGRAMS

pytestmark = pytest.mark.exclusive


@contextmanager
def load_bucket_function(scale):
    record = get_struct_layout("buckets", "question", PROGRAMS)
    with (
        Map.create_array("question", record, 1) as array,
        Skeleton("buckets", PROGRAMS) as skeleton,
    ):
        question = array.map_records(record, 1)
        question["scale"] = tuple(scale)
        skeleton.use_map("questions", array)
        skeleton.load()
        with skeleton.get_program("bucket") as program:

            def get_bucket(ns):
                question["ns"] = ns
                program.run()
                return int(question["bucket"][0])

            yield get_bucket


def test_edges_are_prometheus_le():
    with load_bucket_function(NANOSECONDS) as get_bucket:
        histogram = Histogram(Counter(map(get_bucket, range(1, 9))), 36e-9)
        assert [get_bucket(ns) for ns in (2**32, 2**32 + 1, 2**40 + 1)] == [32, 33, 41]
    assert (
        histogram.get_cumulative_counts(4) == [*map(NANOSECONDS.get_edge, range(4))] == [1, 2, 4, 8]
    )
    assert histogram.get_quantile(0.75, NANOSECONDS) == 6


@pytest.mark.parametrize("scale", [NANOSECONDS, Scale(1000), Scale(250, 100)])
def test_a_duration_lies_between_its_buckets_edges(scale):
    near_edges = st.builds(
        lambda index, offset: scale.get_edge(index) + offset, st.integers(0, 52), st.integers(-1, 1)
    )
    with load_bucket_function(scale) as get_bucket:

        @given(st.integers(0, 2**63 - 1) | near_edges)
        def check_bucket(ns):
            bucket = get_bucket(ns)
            assert bucket == 0 or scale.get_edge(bucket - 1) < ns
            assert bucket == 63 or ns <= scale.get_edge(bucket)

        check_bucket()
