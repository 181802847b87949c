"""The engine on the running kernel, with all registered collectors."""

from contextlib import ExitStack

from ..collectors.base import CollectorContext
from ..collectors.calibration import EmptyProgram
from ..collectors.registry import COLLECTORS
from ..config.settings import Settings
from ..discover import access
from ..discover.host import Host
from .clock import Clock
from .engine import Engine, block_signals


class LocalEngine(Engine):
    def __init__(self, settings: Settings) -> None:
        access.require_access()
        access.raise_limits()
        with block_signals(), ExitStack() as stack:
            empty_program = stack.enter_context(EmptyProgram())
            context = CollectorContext(stack.enter_context(Host()), empty_program)
            super().__init__(settings, context, COLLECTORS, Clock())
            stack.callback(super().close)
            self._stack = stack.pop_all()

    def close(self) -> None:
        self._stack.close()
