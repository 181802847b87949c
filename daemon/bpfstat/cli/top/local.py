"""Takes snapshots from an engine on this host: in this process, or the daemon's."""

import os
import sys
from argparse import Namespace
from collections.abc import Collection
from contextlib import ExitStack

from bpfskel.closing import Closing

from ...config.selectors import parse_selectors
from ...config.settings import MeasurementConfig, Rule, read_request
from ...errors import UserError
from ...model.profile import Profile
from ...model.snapshot import Snapshot
from ...text import escape_text
from ..engines import open_engine
from .feed import SnapshotSource

_MAX_STACKS = 50_000


class LocalSource(SnapshotSource, Closing):
    def __init__(self, args: Namespace, maps: bool) -> None:
        if args.events and not args.select:
            raise UserError("only probes count events; select programs with -b")
        self.name = escape_text(os.uname().nodename)
        settings, measurement = read_request(args, interval=1.0, maps=maps, max_maps=sys.maxsize)
        with ExitStack() as stack:
            self._engine = open_engine(args, settings)
            stack.callback(self._engine.close)
            self._handle = self._engine.add(measurement)
            self._engine.find_labels()  # Hooks and owners in the first table depend on them.
            stack.pop_all()
        self._profile_handle: int | None = None

    def close(self) -> None:
        self._engine.close()

    def read(self) -> Snapshot:
        self._engine.collect()
        return self._engine.take_snapshot(self._handle)

    def set_profiled_program(self, program_id: int | None) -> None:
        if program_id is None:
            raise UserError("This row merges several programs; use `bpfstat profile`.")
        rule = Rule(parse_selectors([str(program_id)]))
        request = MeasurementConfig(
            (rule,), labels=False, max_programs=sys.maxsize, profile_stacks=_MAX_STACKS
        )
        self._profile_handle = self._engine.add(request)

    def read_profile(self) -> Profile | None:
        handle = self._profile_handle
        return None if handle is None else self._engine.take_snapshot(handle).profile

    def stop_profile(self) -> None:
        handle, self._profile_handle = self._profile_handle, None
        if handle is not None:
            self._engine.remove(handle)

    def wait(self, deadline: float, wake_on: Collection[int]) -> list[int]:
        return self._engine.wait(deadline, wake_on)
