"""The constant properties of a program. Snapshots contain them, so no kernel address is allowed."""

from typing import NamedTuple


class Program(NamedTuple):
    id: int
    name: str
    type: str
    tag: str = ""
    loaded_at: float = 0.0  # seconds of CLOCK_BOOTTIME
    memory: int = 0
    jited: bool = True
    function: str = ""  # the main function's name in BTF
    function_id: int = 0  # the main function's BTF type id
    parameters: int = 1  # the main function's parameter count
    program_arrays: tuple[int, ...] = ()  # ids of the maps for its tail calls
    attaches_to: tuple[int, int] = (0, 0)  # the BTF id and type id of a traced function
    sleepable: bool | None = None  # None if the kernel rejects the program iterator
    own: bool = False  # loaded by any bpfstat process
    probe_target_id: int | None = None  # the target's id, if it is part of a bpfstat probe
    maps: tuple[int, ...] = ()  # ids of all maps that it uses
    btf_id: int = 0
