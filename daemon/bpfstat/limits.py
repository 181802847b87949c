"""Server limits, and the division of file descriptors between servers and collectors."""

import errno
import resource

MAX_MESSAGE_BYTES = 64 << 20  # from the collector
MAX_CLIENTS = 32  # of the collector's Unix socket
_MAX_CONNECTIONS = 256
_RESERVED_FOR_FILES = 64  # descriptors for files opened and closed within one collection


def get_max_descriptors() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def get_max_connections() -> int:
    """Return the limit on concurrent HTTP connections, at most a quarter of RLIMIT_NOFILE."""
    return min(_MAX_CONNECTIONS, get_max_descriptors() // 4)


def require_spare_descriptors(newest_fd: int) -> None:
    """Raise EMFILE if `newest_fd` is in the range reserved for clients and short-lived files."""
    # The kernel allocates the lowest free descriptor, so `newest_fd` counts those in use.
    limit = get_max_descriptors()
    if newest_fd >= limit - min(MAX_CLIENTS + _RESERVED_FOR_FILES, limit // 4):
        raise OSError(errno.EMFILE, "too few descriptors are left; raise RLIMIT_NOFILE")
