"""Finds the programs that are pinned in bpffs, directly or through a link or a map."""

import errno
import os
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from bpfskel import loaded
from bpfskel.attached import read_struct_ops_words
from bpfskel.closing import Closing
from bpfskel.native import Descriptor
from bpfskel.programs import ProgramFd
from bpfskel.skeleton import Skeleton, get_struct_layout

from ...errors import RESOURCE_ERRNOS
from ...mounts import list_mount_points
from ..resource_errors import (
    raise_if_resource_error,
    require_descriptors,
    suppress_unless_resource_error,
)
from . import Finding, Findings, LabelKind, Programs


def iter_pins() -> Iterator[tuple[Path, str]]:
    """Yield each pin and its owner: its top-level directory, since an agent uses only one."""
    for root in list_mount_points("bpf"):
        for directory, _, names in os.walk(root, onerror=raise_if_resource_error):
            top_level = Path(directory).relative_to(root).parts[:1]
            for name in names:
                yield Path(directory, name), os.path.join(root, top_level[0] if top_level else name)


class PinFinder(Closing):
    """Loads its BPF program lazily, at the first pin."""

    def __init__(self) -> None:
        self._program: ProgramFd | None = None

    def close(self) -> None:
        if self._program:
            self._program.close()
            self._program = None
            del self._query  # unmaps the array

    def __call__(self, _requested: Programs, programs: Programs) -> Findings:
        struct_ops = {p.id for p in programs.values() if p.type == "struct_ops"}
        for path, owner in iter_pins():
            with ExitStack() as stack:
                pin = None
                with suppress_unless_resource_error():
                    pin = stack.enter_context(Descriptor(os.open(path, os.O_PATH)))
                program_id, map_id = self.read_ids(pin) if pin else (0, 0)
            program_ids = {program_id} if program_id else _read_map_words(map_id) & struct_ops
            yield from (Finding(i, LabelKind.PIN, owner) for i in program_ids)
            yield None

    def read_ids(self, pin: Descriptor) -> tuple[int, int]:
        """Return the program id and the struct_ops map id of an O_PATH descriptor, 0 if absent.

        The pinned object is not opened.
        """
        if not self._program:
            require_descriptors()
            with Skeleton("pin") as skeleton:
                layout = get_struct_layout("pin", "pin_query")
                query = skeleton.create_array("queries", "bpfstat_pin", layout)
                skeleton.load()
                self._program, self._query = skeleton.get_program("bpfstat_pin"), query
        self._query["fd"] = pin.fd
        self._program.run()
        return int(self._query["program_id"][0]), int(self._query["map_id"][0])


def _read_map_words(map_id: int) -> set[int]:
    """Return the 64-bit words of a struct_ops map's value, which include its program ids."""
    if map_id:
        with (
            suppress_unless_resource_error(),
            loaded.open_by_id(loaded.ObjectKind.MAP, map_id) as file,
        ):
            return read_struct_ops_words(file.fd)
    return set()


# The file identity and the program id, or None, of each path in a `pinned:` selector.
_pin_cache: dict[Path, tuple[tuple[int, int], int | None]] = {}


def get_pinned_program(path: Path) -> int | None:
    """Return the id of the program pinned at `path`, or the cached id after a transient error."""
    cached_identity, program_id = _pin_cache.get(path, (None, None))
    try:
        with Descriptor(os.open(path, os.O_PATH)) as pin:
            status = os.fstat(pin.fd)
            identity = status.st_ino, status.st_ctime_ns
            # A link's program can be replaced, so a pin that holds a program is opened each time.
            if program_id if identity == cached_identity else _may_hold_program(pin):
                with loaded.open_pinned(Path(f"/proc/self/fd/{pin.fd}")) as pinned:
                    program_id = int(loaded.read_fdinfo(pinned.fd).get("prog_id", 0)) or None
            else:
                program_id = None
            _pin_cache[path] = identity, program_id
    except OSError as error:
        if error.errno not in {*RESOURCE_ERRNOS, errno.EINTR}:
            _pin_cache.pop(path, None)
            return None
    return program_id


def _may_hold_program(pin: Descriptor) -> bool:
    """If the kernel refuses the finder's program, assume that `pin` holds a program."""
    with PinFinder() as finder:
        try:
            return bool(finder.read_ids(pin)[0])
        except InterruptedError:
            raise
        except OSError as error:
            raise_if_resource_error(error)
            return True
