"""The bucket edges of a histogram, as `struct scale` defines them."""

from typing import NamedTuple

BUCKETS = 64  # bpfstat.h has this too, but a client must not need libbpf


class Scale(NamedTuple):
    first: int = 1  # nanoseconds
    step: int = 0  # without a step, each edge is twice the one before

    def get_edge(self, bucket: int) -> int:
        """Return the longest duration that the bucket holds."""
        return self.first + bucket * self.step if self.step else self.first << bucket


NANOSECONDS = Scale()
