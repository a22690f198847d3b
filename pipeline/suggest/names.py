"""What the name of a key tells of its values."""

import re
from functools import lru_cache

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_KEY_OF = (
    "api|access|private|priv|secret|shared|symmetric|primary|secondary|master|session|auth|app"
    "|account|device|network|nwk|encryption|signing|licen[cs]e|wifi|wpa|wep|sas"
)
_SECRET = re.compile(
    "(.*(password|passwd|passphrase|passcode|secret|token|credential)"
    f"|(.*_)?(psk|pwd|pin_?code|sim_pin|community|connection_?string|({_KEY_OF})_?key)"
    f"|pin|(({_KEY_OF}|admin|user|mqtt|db)_)?pass)s?(_hash|_hex|_pem)?"
)
MAY_BE_SECRET = "pass|secret|token|credential|psk|pwd|pin|community|connection|key"
"""Found in every path that has such a key, in lower case. It spares Python the others."""

_RUNNING = re.compile(
    "(up|run|life)?time|timestamp|ts|epoch|at|seen|updated|modified|hours|seconds|ticks|cycles"
    "|count|counters?|total|seq|sequence|revision|generation|bytes|packets|messages|frames|errors"
    "|odometer|energy|k?wh"
)


def _words(key: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(key)]


@lru_cache(maxsize=1 << 14)
def is_secret_name(key: str) -> bool:
    """Goes by how the name ends, as a setting about a secret is none.

    >>> [is_secret_name(key) for key in ("wifiPSK", "api-key", "token_ttl", "key", "low_pass")]
    [True, True, False, False, False]
    """
    return bool(_SECRET.fullmatch("_".join(_words(key))))


def first_secret_name(path: str) -> str | None:
    """Any key below the first may itself be the secret, as the name of an element."""
    return next(filter(is_secret_name, path.split("/")), None)


def is_running_name(pattern: str) -> bool:
    """Whether the last key that is spelled out is named like a clock or a counter."""
    keys = [key for key in pattern.split("/") if key != "*"]
    return any(map(_RUNNING.fullmatch, _words(keys[-1])))


def is_version_name(pattern: str) -> bool:
    return not {"version", "firmware", "fw", "release", "ver"}.isdisjoint(_words(pattern))
