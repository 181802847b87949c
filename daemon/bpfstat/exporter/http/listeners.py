"""Binds listen addresses."""

import errno
import socket

from tornado.netutil import bind_sockets

from ...config.addresses import Address
from ...errors import UserError

_BACKLOG = 1024
# Without a fixed size the kernel would buffer megabytes for each client that does not read.
_SEND_BUFFER_BYTES = 128 * 1024
_REMEDIES = {
    errno.EADDRINUSE: "stop the listening process (see `ss -ltnp`), or choose another port",
    errno.EACCES: "grant CAP_NET_BIND_SERVICE, or choose a port above 1023",
}


def bind_address(address: Address, flag: str = "--web.listen-address") -> list[socket.socket]:
    try:
        sockets = bind_sockets(address.port, address.host, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        remedy = _REMEDIES.get(getattr(error, "errno", 0), "name an address of this host")
        raise UserError(
            f"cannot listen on {address} ({getattr(error, 'strerror', error)}); "
            f"{remedy} with {flag}"
        ) from None
    if not sockets:  # Tornado skips an IPv6 address that the host lacks.
        raise UserError(f"cannot listen on {address}; name an address of this host")
    for listener in sockets:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
    return sockets
