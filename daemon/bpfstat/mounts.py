"""Lists mount points by file system type."""

import os
import re
from pathlib import Path

TABLE = Path("/proc/self/mounts")

# The kernel escapes only space, tab, newline and backslash in a path, as in \040. Other whitespace
# is a part of its field, and the source field can be empty.
_MOUNT_LINE = re.compile(rb"^[^ \n]* (/[^ \n]*) ([^ \n]+) ", re.MULTILINE)
_OCTAL_ESCAPE = re.compile(rb"\\([0-3][0-7]{2})")


def list_mount_points(file_system: str) -> list[Path]:
    return [
        Path(os.fsdecode(_OCTAL_ESCAPE.sub(lambda match: bytes([int(match[1], 8)]), path)))
        for path, mount_type in _MOUNT_LINE.findall(TABLE.read_bytes())
        if mount_type == file_system.encode()
    ]
