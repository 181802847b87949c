"""Reads snapshots at a fixed interval, and turns each into a frame."""

import select
import sys
import time
from collections.abc import Collection, Iterator

from ...errors import UserError
from ...model.profile import Profile
from ...model.rates import Rates
from ...model.snapshot import Snapshot
from .report import Frame

_STALLED_SECONDS = 10
_RETRY_SECONDS = 30  # Without a terminal, `top` exits when its source has failed for this long.


class SnapshotSource:
    name: str

    def read(self) -> Snapshot:
        raise NotImplementedError

    def set_profiled_program(self, program_id: int | None) -> None:
        """Start the profile of a program and of those that it calls."""
        raise UserError("No profile with --url: run `bpfstat top` on that host.")

    def read_profile(self) -> Profile | None:
        """Return the profile as of the last read, if one has been started."""
        return None

    def stop_profile(self) -> None:
        pass

    def wait(self, deadline: float, wake_on: Collection[int]) -> list[int]:
        """Return the readable descriptors. A source may override this to work between reads."""
        return select.select(list(wake_on), [], [], max(deadline - time.monotonic(), 0))[0]


class Feed:
    """A source error is raised on the first read, and afterwards stored in `frame.error`."""

    frame: Frame

    def __init__(self, source: SnapshotSource, interval: float) -> None:
        self.source, self._interval, self._rates = source, interval, Rates()
        self._update_frame(source.read())
        self._deadline = time.monotonic() + interval

    def wait(self, wake_on: Collection[int]) -> list[int]:
        """Return the readable descriptors, or none once a refresh is due."""
        while True:
            try:
                ready = self.source.wait(self._deadline, wake_on)
            except UserError, OSError:
                # Retrying would busy-loop. The next read reports a lasting error.
                ready = SnapshotSource().wait(self._deadline, wake_on)
            if ready or time.monotonic() >= self._deadline:
                return ready

    def refresh(self) -> bool:
        """Read the source, and return whether the frame has new values."""
        try:
            snapshot = self.source.read()
            # A daemon may answer twice from one collection, which would make everything look idle.
            if abs(snapshot.taken_at - self.frame.snapshot.taken_at) >= self._interval / 4:
                self._update_frame(snapshot)
                return True
            if (age := time.monotonic() - self._updated_at) > _STALLED_SECONDS:
                raise UserError(
                    f"{self.source.name} has not collected for {age:.0f} s; see its log"
                )
        except (UserError, OSError) as error:
            self.frame = Frame(self.source.name, time.time(), self.frame.snapshot, [], str(error))
        finally:
            self._deadline = max(
                self._deadline + self._interval, time.monotonic() + self._interval / 2
            )
        return False

    def iter_frames(self, stop_fd: int) -> Iterator[Frame]:
        """Yield each new frame. Report an outage once on stderr, and raise it if it persists."""
        failing_since = None
        while not self.wait([stop_fd]):
            if self.refresh():
                failing_since = None
                yield self.frame
            elif self.frame.error and failing_since is None:
                failing_since = time.monotonic()
                print(f"bpfstat: retrying: {self.frame.error}", file=sys.stderr)
            elif failing_since is not None and time.monotonic() - failing_since > _RETRY_SECONDS:
                raise UserError(self.frame.error)

    def _update_frame(self, snapshot: Snapshot) -> None:
        self._updated_at = time.monotonic()
        programs, totals = self._rates.update(snapshot)
        self.frame = Frame(self.source.name, time.time(), snapshot, programs, totals=totals)
