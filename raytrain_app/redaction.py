"""Keeps secrets out of messages, the report and wandb.

A secret is the credential in a URI, the value of a job key with a name such as `token`, or the value of an environment
variable with such a name. A library may repeat any of them in its own error, so whole messages are filtered.
"""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

MASK = "***"

_USER_AND_PASSWORD = re.compile(
    r"""
    (?<=:/) (/*)
    (?: [^\s/:@]* : (?!\d+ (?:[/?\s]|$)) \S+  # A password may hold a slash. A number after the colon is a port,
      | (?<=s3://) [^\s/:@?]* : \S+           # except in a bucket, which has none.
      | [^\s/]+                               # A token may stand alone.
    ) @
    """,
    re.VERBOSE,
)
_SECRET_OPTION = re.compile(
    r"""
    ( [?&] [\w.-]* (?:secret|token|password|passwd|credential|signature|sig|key|key_?id) =
    | [?&] [\w.-]+ = (?=[^\s&]* (?:@|%40))    # An endpoint or a proxy may hold a password.
    ) [^\s&'"]+
    """,
    re.IGNORECASE | re.VERBOSE,
)
# A name such as `pad_token` or `image_key` is not a secret's, so `token` and `key` count only after certain words.
_SECRET_NAME = re.compile(
    r"token|(.*[_-])?(password|passwd|secret|(auth|access|api|hf|hub|session|bearer)[_-]?token"
    r"|(api|secret|access|account|private)[_-]?key)",
    re.IGNORECASE,
)
# A shorter value is more likely a word, and masking it would garble messages.
_MIN_SECRET_LENGTH = 8
_PLAIN_WORD = re.compile("[a-z]{1,15}")

# These are the secrets of the jobs that this process has read.
_job_secrets: set[str] = set()


def has_credentials(uri: str) -> bool:
    return bool(_USER_AND_PASSWORD.search(uri) or _SECRET_OPTION.search(uri))


def redact(text: str) -> str:
    """Returns the text with every secret masked."""
    environment_secrets = {value for name, value in os.environ.items() if _is_named_secret(name, value)}
    # A stock password, such as `postgres`, is an ordinary word in paths and messages too.
    environment_secrets = {secret for secret in environment_secrets if not _PLAIN_WORD.fullmatch(secret)}
    for secret in sorted(_job_secrets | environment_secrets, key=len, reverse=True):
        text = text.replace(secret, MASK)
    text = _USER_AND_PASSWORD.sub(rf"\1{MASK}@", text)
    return _SECRET_OPTION.sub(rf"\1{MASK}", text)


def redact_values(value: Any, name: str = "") -> Any:
    """Returns a copy of nested dicts and lists with every secret masked. `name` is the key that holds `value`."""
    if isinstance(value, Mapping):
        return {key: redact_values(item, str(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [redact_values(item, name) for item in value]
    if _is_named_secret(name, value):
        return MASK
    if isinstance(value, str) and "://" in value and has_credentials(value):
        return redact(value)
    return value


def remember_secrets(job: Mapping[str, Any]) -> None:
    """Makes `redact` mask the job's secrets from here on, wherever they appear."""
    _job_secrets.update(value for key, value in _leaves(job) if _is_named_secret(_last_name(key), value))


def secret_keys(job: Mapping[str, Any]) -> list[str]:
    """Returns the dotted keys whose values hold a secret."""
    return [key for key, value in _leaves(job) if redact_values(value, _last_name(key)) != value]


def _leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each text in nested dicts and lists, with its dotted key."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, Mapping | list):
        children = value.items() if isinstance(value, Mapping) else enumerate(value)
        for name, child in children:
            yield from _leaves(child, f"{key}.{name}" if key else str(name))


def _last_name(key: str) -> str:
    return key.rpartition(".")[2]


def _is_named_secret(name: str, value: Any) -> bool:
    if not isinstance(value, str) or len(value) < _MIN_SECRET_LENGTH:
        return False
    # A tokenizer's special tokens, such as <|endoftext|>, are in brackets.
    return _SECRET_NAME.fullmatch(name) is not None and not value.startswith(("<", "["))
