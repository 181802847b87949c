"""Checks privileges and raises resource limits at start-up."""

import resource
from contextlib import suppress

from bpfskel import loaded
from bpfskel.native import LibraryError

from ..errors import UserError


def require_access() -> None:
    try:
        next(loaded.iter_ids(loaded.ObjectKind.PROGRAM), None)
    except LibraryError as error:
        raise UserError(
            f"cannot load libbpf ({error}); install version 1.1 or later, "
            "such as with `apt install libbpf1` or `dnf install libbpf`"
        ) from error
    except PermissionError as error:
        raise UserError(
            "not permitted to list BPF programs; run as root, or with CAP_SYS_ADMIN in the "
            "host's user namespace and no seccomp filter on bpf()"
        ) from error
    except OSError as error:
        raise UserError(
            f"cannot list BPF programs ({error.strerror}); use a kernel with CONFIG_BPF_SYSCALL"
        ) from error


def raise_limits() -> None:
    """A probe uses 4 or 5 descriptors, and before Linux 5.11 maps count towards RLIMIT_MEMLOCK."""
    for limit in (resource.RLIMIT_NOFILE, resource.RLIMIT_MEMLOCK):
        _, hard_limit = resource.getrlimit(limit)
        with suppress(ValueError):
            resource.setrlimit(limit, (hard_limit, hard_limit))
