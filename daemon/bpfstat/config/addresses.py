"""Parses listen addresses."""

import re
from typing import NamedTuple

from ..errors import UserError


class Address(NamedTuple):
    host: str  # An empty host means every address.
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_address(text: str) -> Address:
    host = r"\[([\w.%-]*:[\w.:%-]*)\]|((?:[\w-]{1,63}\.?)*+)"
    match = re.fullmatch(rf"(?:{host}):(\d{{1,5}})", text, re.ASCII)
    if not match or int(match[3]) > 65535:
        raise UserError(
            f"{text!r} is not an address to listen on; "
            "write HOST:PORT, [IPV6]:PORT or :PORT, with a port up to 65535"
        )
    return Address(match[1] or match[2], int(match[3]))
