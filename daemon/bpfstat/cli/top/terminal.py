"""Draws the screen with curses, and passes it the keys."""

import curses
import locale
import logging
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ...errors import UserError
from .columns import ASCII, Glyphs
from .feed import Feed
from .maps import ScreenWithMaps
from .screen import Screen, Style
from .view import View

_STDIN_FD = 0
_ATTRIBUTES = {
    Style.PLAIN: curses.A_NORMAL,
    Style.BOLD: curses.A_BOLD,
    Style.HEADER: curses.A_REVERSE,
    Style.SORTED: curses.A_BOLD | curses.A_UNDERLINE,
    Style.SELECTED: curses.A_BOLD,
}


def run_interactive(feed: Feed, view: View, signals_fd: int, refreshes: int | None) -> None:
    """Run until the user quits, a signal other than SIGWINCH arrives, or `refreshes` are done."""
    glyphs = Glyphs() if locale.getencoding() == "UTF-8" else ASCII
    screen = ScreenWithMaps(view, feed.frame, glyphs, feed.source)
    refresh_count = 0
    with _open_window() as window:
        while refresh_count != refreshes:
            _draw_screen(window, screen)
            ready = feed.wait([_STDIN_FD, signals_fd])
            if signals_fd in ready:
                if set(os.read(signals_fd, 4096)) != {signal.SIGWINCH}:
                    return
                # curses refuses the size 0x0, which a terminal reports when it does not know.
                with suppress(curses.error, OSError, OverflowError):
                    curses.resizeterm(*reversed(os.get_terminal_size()))
            elif ready:
                # A terminal that has hung up is always ready, and no longer a terminal.
                if not os.isatty(_STDIN_FD) or not all(map(screen.handle_key, _read_keys(window))):
                    return
            else:
                refresh_count += feed.refresh()
                screen.frame = feed.frame
                if screen.profile:
                    screen.profile.refresh()


@contextmanager
def _open_window() -> Iterator[curses.window]:
    try:
        curses.setupterm()
    except curses.error as error:
        raise UserError(f"unknown terminal ({error}); set TERM=xterm, or pipe to cat") from error
    # With this handler the signal wakes the loop, and curses does not install its own.
    signal.signal(signal.SIGWINCH, lambda *_: None)
    logging.disable()  # Log lines would overwrite the table.
    window = curses.initscr()
    try:
        curses.noecho()
        curses.cbreak()
        curses.set_escdelay(50)
        window.keypad(True)
        window.nodelay(True)
        with suppress(curses.error):  # Some terminals cannot hide the cursor.
            curses.curs_set(0)
        yield window
    finally:
        with suppress(curses.error):  # The terminal may be gone.
            curses.endwin()
        logging.disable(logging.NOTSET)


def _read_keys(window: curses.window) -> Iterator[str]:
    with suppress(curses.error):  # curses raises this when there is no more input.
        while True:
            key = window.get_wch()
            if key != curses.KEY_RESIZE:
                yield key if isinstance(key, str) else curses.keyname(key).decode()


def _draw_screen(window: curses.window, screen: Screen) -> None:
    height, width = window.getmaxyx()
    window.erase()
    for row, line in enumerate(screen.build_lines(width, height)):
        # insstr(), from right to left, clips at the edge, where addstr() would wrap.
        for text, style in reversed(line):
            window.insstr(row, 0, text, _ATTRIBUTES[style])
    window.refresh()
