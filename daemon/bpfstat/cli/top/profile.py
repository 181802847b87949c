"""Shows the live profile of the program that is selected in `top`."""

import textwrap
from contextlib import suppress

from ...errors import UserError
from ...model.profile import Profile
from ..profile.text import format_text
from .feed import SnapshotSource
from .view import get_scroll_step


class ProfilePane:
    def __init__(self, source: SnapshotSource, program_id: int | None) -> None:
        self._source, self._first_row = source, 0
        self._profile: Profile | None = None
        self._message = "Sampling..."
        try:
            source.set_profiled_program(program_id)
        except (UserError, OSError) as error:
            self._message = str(error)

    def close(self) -> None:
        with suppress(UserError, OSError):  # The table reports a source that has failed.
            self._source.stop_profile()

    def refresh(self) -> None:
        try:
            self._profile = self._source.read_profile()
        except (UserError, OSError) as error:
            self._profile, self._message = None, str(error)

    def scroll(self, key: str, page: int) -> None:
        self._first_row = max(self._first_row + get_scroll_step(key, page), 0)

    def render_page(self, width: int, height: int) -> list[str]:
        if self._profile:
            lines = format_text(self._profile, width=width).splitlines()
        else:
            lines = textwrap.wrap(self._message, width)
        self._first_row = max(min(self._first_row, len(lines) - height), 0)
        return lines[self._first_row : self._first_row + height]
