"""Encodes and decodes JSON files that carry their format version and their own checksum.

Log records, summaries, model versions and output manifests are all stored in this way.
"""

from typing import TypeVar

import xxhash
from pydantic import ValidationError

from relight.errors import Refused, StorageError
from relight.run.data import Data
from relight.run.records import FORMAT

D = TypeVar("D", bound=Data)

MAX_BYTES = 64 * 2**20


class Unreadable(StorageError):
    """Raised when storage is reachable, but one of relight's own files is missing or damaged."""


class NewerFormat(Refused):
    """Raised for a file in a format that only a later release of relight can read."""


class Versioned(Data):
    format: int = 1


def encode(document: Data) -> bytes:
    """Return the document as one line of JSON, whose first field is a checksum of the rest."""
    rest = document.model_dump_json().encode().removeprefix(b"{") + b"\n"
    return _head(rest) + rest


def decode(kind: type[D], data: bytes, url: str) -> D:
    """Check and parse what `encode` wrote. `url` names the file in an error."""
    if len(data) > MAX_BYTES:
        raise Unreadable(f"{url} is larger than the limit of {MAX_BYTES >> 20} MiB.")
    try:
        # Check the version first, since a later format may use a different checksum.
        if (version := Versioned.model_validate_json(data).format) > FORMAT:
            raise NewerFormat(
                f"{url} has format {version}, and this relight reads up to {FORMAT}. "
                "Upgrade relight."
            )
        if not data.startswith(_head(data[len(_head(b"")) :])):
            raise Unreadable(f"{url} is damaged: its checksum does not match.")
        return kind.model_validate_json(data)
    except ValidationError as error:
        raise Unreadable(f"{url} is damaged: {error.errors()[0]['msg']}.") from None


def _head(rest: bytes) -> bytes:
    return b'{"checksum":"%s",' % xxhash.xxh3_64_hexdigest(rest).encode()
