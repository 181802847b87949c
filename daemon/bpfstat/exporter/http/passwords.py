"""Authenticates clients by password."""

import asyncio
import base64
import hashlib
from collections.abc import Mapping
from concurrent.futures import Executor

from bcrypt import checkpw
from tornado.web import HTTPError

_MAX_PASSWORD_BYTES = 72  # bcrypt's input limit
_MAX_PENDING_CHECKS = 16


class PasswordVerifier:
    """Runs bcrypt, which is slow, in a worker thread, and caches successful verifications."""

    def __init__(self, executor: Executor) -> None:
        self._executor, self._pending_count = executor, 0
        self._verified: dict[bytes, bytes] = {}  # SHA-256 digests, by bcrypt hash

    async def verify(self, users: Mapping[bytes, bytes], authorization: str) -> bool:
        scheme, _, encoded = authorization.partition(" ")
        try:
            user, colon, password = base64.b64decode(encoded).partition(b":")
        except ValueError:
            return False
        if scheme.lower() != "basic" or not colon:
            return False
        # An unknown user takes as long as a known one, so that timing reveals no user names.
        hashed, password = users.get(user) or min(users.values()), password[:_MAX_PASSWORD_BYTES]
        digest = hashlib.sha256(hashed + password).digest()
        if user in users and self._verified.get(hashed) == digest:
            return True
        if is_valid := await self._check_password(password, hashed) and user in users:
            self._verified[hashed] = digest
        return is_valid

    async def _check_password(self, password: bytes, hashed: bytes) -> bool:
        if self._pending_count >= _MAX_PENDING_CHECKS:
            raise HTTPError(429)
        self._pending_count += 1
        try:
            return await asyncio.wrap_future(self._executor.submit(checkpw, password, hashed))
        finally:
            self._pending_count -= 1
