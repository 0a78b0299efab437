"""Tells credentials from other settings, and keeps those in `storage_options` out of records.

Training code calls many things a token or a key. So a name alone decides only if it is unambiguous:
`api_key` is a credential, and `eos_token` is not. For an ambiguous name, the look of the value
decides. `withholding` applies these rules to the job's other fields.
"""

import functools
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from relight.errors import JobError

STORAGE_PREFIX, JOB_PREFIX = "RELIGHT_STORAGE_", "RELIGHT_SECRET_"
LISTED = f"{JOB_PREFIX}NAMES"
"""The variable in which `relight serve` lists its jobs' `secrets`, separated by spaces."""
REFERENCE = re.compile(r"\$\{(\w+)\}")

Substitute = Callable[[str, str], str]
"""A function that takes a credential's name and value, and returns the text that replaces it."""

_SERVICES = (
    "api|access|auth|secret|private|client|customer|account|license|signing|encryption|master"
    "|subscription|hf|huggingface|hub|wandb|comet|neptune|openai|anthropic|github|gh|gitlab|kaggle"
)
_PLAINLY_SECRET = re.compile(
    r"(passw(or)?d|passphrase|secret|credential|authorization|connection_string)s?$"
    r"|(^|_)(auth_string|basic_auth|amz_signature|webhook_url|sentry_dsn|access_key_id)$"
    r"|(^|_)(db|smtp|user|proxy|mysql|redis)_(pass|pwd)$|(github|gh|gitlab)_pat$"
    rf"|(^|_)({_SERVICES})_?(key|token)$|(^|_)api_?(keys|tokens)$"
    r"|(^|_)(bearer|bot|refresh|session|security|sas|oauth|slack)_?token$|^token$"
)
_PLAINLY_NOT = re.compile(
    r"(^|_)(eos|bos|eot|eod|pad|unk|sep|cls|mask|start|end|stop|special|image|video|audio|blank"
    r"|placeholder|initializer|delimiter|per)_token$"
    r"|(^|_)(sort|cache|partition|primary|public|metric|text|label|input|output|s3|object)_key$"
)
_NO_CREDENTIAL = re.compile(
    r"(?i:true|false|none|null|auto|empty|[01])|\$\{.*\}|\$[A-Z_]+"  # a switch, or a reference
    r"|[\w./~ -]+\.(json|ya?ml|pem|txt|key|p12|ini|cfg)"  # the file that holds one
    r"|[a-z_]+_id"  # a table's column
)
_ISSUED = re.compile(
    r"(hf_|gh[pos]_)[A-Za-z0-9]{20,}|(sk-|glpat-|github_pat_|xox[bp]-)[\w-]{20,}"
    r"|https://hooks\.slack\.com/\S+"
)
"""The formats of the keys that well-known services issue. Such a value is secret under any name."""
_NO_TOKEN = re.compile(r"cloud|anon|google_default|cache|browser|<.*>|\[\w+\]")
"""Values of `token` that are not secret: gcsfs's login methods, and tokenizers' special tokens."""
_IN_TEXT = re.compile(
    r"""https?://(?P<user>[^/\s:@]{16,})(?=(:|:x-oauth-basic)?@)
    | ://[^/\s:]*:(?P<password>[^/\s"]+)(?=@(?!sha256:))
    | (?i:authorization["']?:\s*["']?(bearer|basic|token)\s+)(?P<token>[^\s"']+)
    """,
    re.VERBOSE,
)
_NAMED_IN_TEXT = re.compile(
    r"""(?<![\w.-])(?=(?P<before>(--[\w.-]+\s+(?!-) | [\w.-]+(=|["']:\s*)) ["']?)
    (?P<value>(?<=")[^"]+ | (?<=')[^']+ | [^\s"'&;,}]+))""",
    re.VERBOSE,
)
_NO_OTHER_SOURCE = ("customer_key",)
"""Storage options that the backend's own credential chain cannot supply."""


def is_credential(name: str, value: object) -> bool:
    """Return whether a setting with this name and this value is a secret."""
    if isinstance(value, str) and _ISSUED.fullmatch(value):
        return True
    if not (name := _words_if_suspect(name)):
        return False
    if type(value) is int and name.endswith(("password", "passwd")):
        value = str(value)
    if not (isinstance(value, str) and value.strip()) or _NO_CREDENTIAL.fullmatch(value):
        return False
    if name.endswith("token") and _NO_TOKEN.fullmatch(value):
        return False
    if _PLAINLY_SECRET.search(name):
        return True
    is_one_word = re.fullmatch(r"[\w.~+/=:%-]{8,}", value, re.ASCII)
    jumps = re.findall(r"\d[a-zA-Z]|[a-z][A-Z]", value)
    is_long = len(value) >= 16
    # A model's name has digits too, but as short words: `llama3_8b_4bit`.
    has_long_run = re.search(r"[A-Za-z0-9+/%]{12}", value)
    looks_random = is_long and has_long_run and len(jumps) >= 3 and not value.isalpha()
    is_odd_token = name.endswith("token") and (len(jumps) >= 2 or (is_long and value.isalnum()))
    return bool(is_one_word and (looks_random or is_odd_token))


def is_secret_variable(name: str, value: str) -> bool:
    """Return whether an environment variable is a secret.

    This is `is_credential`, except that a name ending in `_KEY` is judged as strictly as a token.
    """
    words = _words(name)
    is_likely = words.endswith(("_key", "_token")) and not _PLAINLY_NOT.search(words)
    return is_credential(name, value) or (is_likely and is_credential("any_token", value))


def within_text(text: str, substitute: Substitute) -> str:
    """Replace the credentials inside a URL, a header, a command line or a JSON text."""

    def in_url(found: re.Match[str]) -> str:
        name = next(name for name in ("password", "user", "token") if found[name])
        if REFERENCE.fullmatch(found[name]):
            return found[0]
        return found[0].removesuffix(found[name]) + substitute(name, found[name])

    text, end, parts = _IN_TEXT.sub(in_url, text), 0, []
    for found in _NAMED_IN_TEXT.finditer(text):
        name, value = found["before"].strip("-=:\"' \t\n"), found["value"]
        if found.start() >= end and "${" not in value and is_credential(name, value):
            parts += [text[end : found.start("value")], substitute(name, value)]
            end = found.end("value")
    return "".join([*parts, text[end:]])


def variable(prefix: str, *words: str) -> str:
    """Return the name of the environment variable that supplies a credential."""
    in_ascii = " ".join(words).encode("ascii", "backslashreplace").decode()
    return prefix + "_".join(re.findall(r"[A-Z0-9]+", in_ascii.upper()))


def without_supplied(env: Mapping[str, str]) -> dict[str, str]:
    """Return `env` without any job's credentials, so that a server cannot pass them to another."""
    prefixes, listed = (STORAGE_PREFIX, JOB_PREFIX), env.get(LISTED, "").split()
    return {name: env[name] for name in env if not (name.startswith(prefixes) or name in listed)}


def is_storage_credential(key: str, value: object) -> bool:
    """Return whether an entry of `storage_options` is a credential.

    This is stricter than `is_credential`. Here `key` never names a column of a dataset, and a user
    name counts too, because it is half of a login.
    """
    names = r"secret|passw|token|credential|(^|_)key(?<!kms_key)(_id)?$|^(username|auth)$"
    if not (re.search(names, _words(key)) or is_credential(key, "a secret")):
        return False
    if isinstance(value, str):
        return is_credential("token" if key == "token" else "secret", value)
    return bool(value) and value is not True


def withheld(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the storage options with each credential replaced by a `${VARIABLE}` reference."""
    return _substituted(options, lambda name, _: f"${{{variable(STORAGE_PREFIX, name)}}}")


def variables(options: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Return the name and value of each variable that `reveal` needs to undo `withheld`."""
    found = []

    def note(name: str, value: str) -> str:
        found.append((variable(STORAGE_PREFIX, name), value))
        return value

    _substituted(options, note)
    return iter(found)


def referenced(options: Mapping[str, Any]) -> Iterator[str]:
    """Yield the names of the environment variables that `reveal` reads."""
    for value in options.values():
        if isinstance(value, Mapping):
            yield from referenced(value)
        elif isinstance(value, str):
            yield from REFERENCE.findall(value)


def reveal(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the storage options with each `${VARIABLE}` read from the environment.

    A withheld credential whose variable is unset is left out, so that the backend's standard
    credential chain takes over.
    """
    revealed: dict[str, Any] = {}
    for key, value in options.items():
        if isinstance(value, Mapping):
            revealed[key] = reveal(value)
        elif not isinstance(value, str):
            revealed[key] = value
        elif not (unset := [name for name in REFERENCE.findall(value) if name not in os.environ]):
            revealed[key] = REFERENCE.sub(lambda found: os.environ[found[1]], value)
        elif not value.startswith(f"${{{STORAGE_PREFIX}") or _words(key).endswith(_NO_OTHER_SOURCE):
            raise JobError(
                f"storage_options.{key} reads ${{{unset[0]}}}, which is not set. Export it."
            )
    return revealed


def _substituted(options: Mapping[str, Any], substitute: Substitute) -> dict[str, Any]:
    def one(key: str, value: Any) -> Any:
        if is_storage_credential(key, value):
            return substitute(key, str(value))
        if isinstance(value, str):
            return within_text(value, lambda name, secret: substitute(f"{key} {name}", secret))
        return _substituted(value, substitute) if isinstance(value, Mapping) else value

    return {key: one(key, value) for key, value in options.items()}


@functools.lru_cache(4096)  # `relight ls` asks about the same names for every run
def _words_if_suspect(name: str) -> str:
    """Return the name as `_words` spells it if it may name a credential, or else an empty text."""
    words = _words(name)
    is_unclear = re.search(r"(^|_)(key|token|auth|sig)$", words) and not _PLAINLY_NOT.search(words)
    return words if is_unclear or _PLAINLY_SECRET.search(words) else ""


def _words(name: str) -> str:
    """Spell `SSECustomerKey`, `--api-key` and `hub.token` alike: in lower case, joined by `_`."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name)
    return "_".join(re.findall(r"[a-z0-9]+", name.lower()))
