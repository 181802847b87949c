"""Base classes for objects that own a resource."""

from contextlib import ExitStack
from typing import Self


class Closing:
    """A context manager that calls `close` on exit."""

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class ClosingStack(Closing):
    """Closes `_stack`, which the constructor assigns once it has acquired every resource."""

    _stack: ExitStack

    def close(self) -> None:
        self._stack.close()
