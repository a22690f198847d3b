"""Proposes `secret_fields` for the keys that are named like secrets, and may hold one."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

from pipeline.base.patterns import Place
from pipeline.base.sql_text import sql_file
from pipeline.history.database import Database
from pipeline.secrets.secrecy import Secrecy
from pipeline.suggest.proposals import Proposal

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_KEY_OF = (
    "api|access|private|priv|secret|shared|symmetric|primary|secondary|master|session|auth|app"
    "|account|device|network|nwk|encryption|signing|licen[cs]e|wifi|wpa|wep|sas"
)
_SECRET = re.compile(
    "(.*(password|passwd|passphrase|passcode|secret|token|credential)"
    f"|(.*_)?(psk|pwd|pin_?code|sim_pin|community(_string)?|connection_?string|({_KEY_OF})_?key)"
    f"|pin|(({_KEY_OF}|admin|user|mqtt|db)_)?pass)s?(_hash|_hex|_pem)?"
)


def secret_name_in(path: str) -> str | None:
    """Goes by how a key's name ends, as a setting about a secret is none.

    >>> [secret_name_in(one) for one in ("/wifiPSK/0", "/a/api-key", "/token_ttl", "/low_pass")]
    ['wifiPSK', 'api-key', None, None]
    """
    return next(filter(_is_secret_name, path.split("/")), None)


@lru_cache(maxsize=1 << 14)
def _is_secret_name(key: str) -> bool:
    return bool(_SECRET.fullmatch("_".join(_WORD.findall(key)).lower()))


def secrets(db: Database, families: Iterable[str], hidden: Secrecy) -> Iterator[Proposal]:
    """A name is made secret at any depth, unless it also stands over something harmless."""
    named = {family: name for family in families if (name := secret_name_in(family))}
    rows = db.execute(sql_file("suggest/secrets"), {"wanted": list(named)}).fetchall()
    harmless = {family for family, is_harmless in rows if is_harmless}
    mixed = {named[family] for family in harmless}
    found = (
        family for family in named if family not in harmless and not hidden.hides(Place(family))
    )
    for pattern in dict.fromkeys(
        family if named[family] in mixed else f"**/{named[family]}" for family in found
    ):
        yield Proposal("secret_fields", pattern, "It is named like a secret. Masks its values.")
