"""Configures logging to standard error."""

import json
import logging
import os
import time

from .text import escape_text

LEVELS = {
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warn": logging.WARNING,
    "error": logging.ERROR,
}
DEFAULT_LEVEL, DEFAULT_FORMAT = "info", "text"
_SYSLOG_PRIORITIES = {"debug": 7, "info": 6, "warn": 4, "error": 3}


def configure_logging(level: str | None, log_format: str = DEFAULT_FORMAT) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(log_format))
    logging.basicConfig(level=LEVELS[level or DEFAULT_LEVEL], handlers=[handler], force=True)
    # Tornado logs each malformed request and failed handshake, so any client could fill the log.
    logging.getLogger("tornado.general").setLevel("DEBUG" if level == "debug" else "CRITICAL")


class _Formatter(logging.Formatter):
    def __init__(self, log_format: str) -> None:
        super().__init__()
        self._log_format, self._to_journal = log_format, _is_journal()

    def format(self, record: logging.LogRecord) -> str:
        level = next((name for name in LEVELS if record.levelno <= LEVELS[name]), "error")
        message = super().format(record)
        if self._log_format == "text":
            prefix = f"<{_SYSLOG_PRIORITIES[level]}>" if self._to_journal else "bpfstat: "
            return "\n".join(prefix + escape_text(line) for line in message.split("\n"))
        date_time = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created))
        timestamp = f"{date_time}.{int(record.msecs):03}Z"
        if self._log_format == "json":
            return json.dumps({"time": timestamp, "level": level.upper(), "msg": message})
        return f"time={timestamp} level={level.upper()} msg={json.dumps(message)}"


def _is_journal() -> bool:
    """Return whether stderr is the journal. JOURNAL_STREAM alone may have been inherited."""
    if not (stream := os.environ.get("JOURNAL_STREAM")):
        return False
    stderr = os.fstat(2)
    return stream == f"{stderr.st_dev}:{stderr.st_ino}"
