"""Distinguishes descriptor or memory exhaustion from an absent object or kernel feature."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from bpfskel.native import Descriptor

from ..errors import RESOURCE_ERRNOS

_DESCRIPTORS_PER_LOAD = 8


def raise_if_resource_error(error: OSError) -> None:
    if error.errno in RESOURCE_ERRNOS:
        raise error


@contextmanager
def suppress_unless_resource_error() -> Iterator[None]:
    """Suppress any OSError except descriptor or memory exhaustion."""
    try:
        yield
    except OSError as error:
        raise_if_resource_error(error)


def require_descriptors() -> None:
    """Raise OSError unless there are enough free descriptors to load one of our objects.

    libbpf misreports EMFILE as missing kernel BTF, or caches it as a missing feature.
    """
    with ExitStack() as stack:
        for _ in range(_DESCRIPTORS_PER_LOAD):
            stack.enter_context(Descriptor(os.open("/", os.O_PATH)))
