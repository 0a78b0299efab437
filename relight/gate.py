"""The one gate that conceals secrets in text.

All text that a run stores or shows is held by an `Error`, a `Line`, a `Point` or a record's
`Metrics`, and each of those passes its text through `conceal` as it is made. So the log, the
journal, Prefect, the terminal and the callbacks need not conceal anything. A process only has to
say which values are secret, with `hide` or `hiding`. A password in a URL is always concealed.
"""

import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote, unquote

MASK = "***"
MIN_SECRET_CHARS = 4
"""Hiding a shorter value would garble the text, and so give the value away."""
MIN_UNUSUAL_CHARS = 8
"""A shorter secret, such as `test`, is too likely to occur by chance in code or in a setting."""
MIN_UNIQUE_CHARS = 12
"""A shorter secret may be an ordinary word, such as `postgres` or the name of a metric."""

_LOGIN = re.compile(r"(?<=://)[^/\s:]*:[^/\s\"]*(?=@(?!sha256:))")
_lock = threading.Lock()
_given: list[str] = []
_hidden: tuple[str, ...] = ()
"""Every spelling of the secrets, longest first, since one secret may contain another."""


def conceal(text: str, *, words: Iterable[str] = (), min_chars: int = MIN_SECRET_CHARS) -> str:
    """Replace each secret in the text with `***`, and each of `words` where it stands alone."""
    for secret in _hidden:
        if secret in text and len(secret) >= min_chars:
            text = text.replace(secret, MASK)
    for word in _spellings(words) if words else ():
        text = re.sub(rf"(?<!\w){re.escape(word)}(?!\w)", MASK, text)
    return _LOGIN.sub(MASK, text) if "://" in text else text


def conceal_within(value: Any) -> Any:
    """Pass each text in a tree of JSON values through `conceal`."""
    if isinstance(value, str):
        return conceal(value)
    if isinstance(value, dict):
        return {
            conceal(key, min_chars=MIN_UNIQUE_CHARS) if _hidden else key: conceal_within(inner)
            for key, inner in value.items()
        }
    return [conceal_within(inner) for inner in value] if isinstance(value, list) else value


def hide(secrets: Iterable[str]) -> None:
    """Conceal these values from now on, in this whole process."""
    _change(add=secrets)


@contextmanager
def hiding(secrets: Iterable[str]) -> Iterator[None]:
    """Conceal these values in this whole process, until the block ends."""
    _change(add=(secrets := list(secrets)))
    try:
        yield
    finally:
        _change(remove=secrets)


def _change(*, add: Iterable[str] = (), remove: Iterable[str] = ()) -> None:
    global _hidden
    with _lock:
        _given.extend(add)
        for secret in remove:
            _given.remove(secret)
        _hidden = _spellings(_given)


def _spellings(secrets: Iterable[str]) -> tuple[str, ...]:
    """List each line of each secret, as it is, as `repr` prints it, and as a URL holds it."""
    lines = {line for secret in secrets for line in secret.splitlines() if line.strip()}
    lines |= {re.sub(r"(?i)^(bearer|basic) +", "", line) for line in lines}
    in_urls = {quote(line, safe="", errors="replace") for line in lines} | {*map(unquote, lines)}
    spellings = lines | in_urls | {repr(line)[1:-1] for line in lines}
    return tuple(sorted(spellings, key=len, reverse=True))
