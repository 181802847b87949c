"""The exception type that is reported to users without a traceback."""

import errno

# These errors are transient, so they do not show that the kernel lacks a feature.
RESOURCE_ERRNOS = {errno.EMFILE, errno.ENFILE, errno.ENOMEM}


class UserError(Exception):
    """A failure that the user can fix. Its message names the cause and the remedy."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status  # the process's exit status
