"""An S3 client that reads its keys again when they expire, which `s3` sends its requests through.

botocore itself reads a credentials file only once. Every use of a private part of s3fs is here.
"""

import asyncio
import logging
import math
import time
from collections.abc import Mapping
from typing import Any

import s3fs
from aiobotocore.session import AioSession
from botocore import exceptions as boto

from relight import bounds

logger = logging.getLogger(__name__)

STALE_KEY_CODES = {"ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired", "InvalidToken"}
# MinIO forgets keys that have expired, so it reports them as wrong keys.
STALE_KEY_CODES |= {"InvalidAccessKeyId", "InvalidTokenId", "InvalidClientTokenId"}
STALE_KEY_CODES |= {"SignatureDoesNotMatch"}


class _FileSystem(s3fs.S3FileSystem):  # type: ignore[misc]
    @staticmethod
    def close_session(loop: asyncio.AbstractEventLoop, client: Any) -> None:
        """Close the client on its own loop, not the loop in which it is garbage collected."""
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            s3fs.S3FileSystem.close_session(loop, client)
        else:
            asyncio.run_coroutine_threadsafe(client.__aexit__(None, None, None), loop)


class Client:
    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options = options
        self.fs = self._open()
        self.accepted = False
        """Whether S3 has ever accepted the keys. Until then, a refusal means they are wrong."""
        given = self.fs.key or self.fs.client_kwargs.get("aws_access_key_id")
        self._has_fixed_keys = bool(given or self.fs.anon or self.fs.session)
        self._reading = asyncio.Lock()
        self._read_at = -math.inf

    @property
    def awaits_renewal(self) -> bool:
        """Whether keys that S3 now refuses may still be replaced by valid ones."""
        return self.accepted and not self._has_fixed_keys

    async def call(self, method: str, **parameters: Any) -> Any:
        """Send a request through s3fs, which adds `s3_additional_kwargs` such as encryption."""
        return await self.fs._call_s3(method, **parameters)

    async def renew(self) -> None:
        """Read the keys from their source again, and use them if they have changed."""
        async with self._reading:
            if self._has_fixed_keys or time.monotonic() - self._read_at < bounds.S3_KEYS_REREAD_S:
                return
            self._read_at = time.monotonic()
            # A half-written credentials file may fail to parse, or make botocore fall back on
            # another identity. Both cases are ignored, and the next refusal reads the file again.
            try:
                old = await self.fs.session.get_credentials()
                if old is None or old.method == "env":
                    self._has_fixed_keys = True
                    return
                session = AioSession(**self.fs.kwargs)
                new = await session.get_credentials()
                if new and new.method == old.method and await _keys(new) != await _keys(old):
                    self.fs = self._open(session=session)
            except (boto.BotoCoreError, boto.ClientError) as error:  # its text may name a key
                logger.debug("The AWS keys could not be read again: %s", type(error).__name__)

    def _open(self, **changes: Any) -> Any:
        fs = _FileSystem(**{**self._options, **changes, "skip_instance_cache": True})
        fs.retries = 1
        return fs


async def _keys(credentials: Any) -> object:
    """Return the keys, or None if they are unavailable, as when expired keys assume a role."""
    try:
        return await credentials.get_frozen_credentials()
    except (boto.BotoCoreError, boto.ClientError) as error:
        logger.debug("The AWS keys could not be resolved: %s", type(error).__name__)
        return None
