r"""What is secret with no rules at all: what is named like a secret, and text that holds one.

>>> [is_secret_name(key) for key in ("wifiPSK", "DB_PASSWORD", "api-key", "PIN 2 (door)")]
[True, True, True, True]
>>> [is_secret_name(key) for key in ("key", "token_ttl", "max_tokens", "low_pass")]
[False, False, False, False]
>>> [is_secret_text(text) for text in ("mqtts://pump:hunter2@hub", "Host=hub;Pwd=x", "hub:8883")]
[True, True, False]

`docs/rules.md` lists the names.
"""

import re
from functools import cache

from pipeline.syntax import regexes

_KINDS_OF_KEY = (
    "access|account|activation|admin|aes|api|app|apps|auth|authentication|authorization|client"
    "|decryption|deploy|device|encryption|hmac|licen[cs]e|master|network|nwk|nwks|primary|priv"
    "|private|radius|recovery|root|sas|secondary|secret|server|session|shared|signing|ssh|ssl"
    "|subscription|symmetric|tacacs|tls|wep|wifi|wlan|wpa"
)
_KINDS_OF_PASS = (
    "admin|ap|auth|become|bind|broker|db|default|ftp|key|login|mail|mongo|mqtt|postgres|redis"
    "|require|root|sim|smtp|sql|ssh|store|user|vpn|wifi|wlan"
)
_ENDINGS = (
    "(?:pass_(?:word|wd|phrase|code)|pwd|secret|token|credential|cred|psk|jwt|authorization"
    f"|pin_code|community|connection_string|dockerconfigjson|(?:{_KINDS_OF_KEY})_key"
    f"|(?:{_KINDS_OF_PASS})_(?:pass|pw|pin))s?"
)
_WHOLE_NAMES = "(?:pass|pin|pw)"
"""After another word these are mostly something else, as in `low_pass` and `relay_pin`."""
_FORMS = "(?:_(?:hash|hex|pem|base|b|data|value|string|encrypted|plain|old|new))?_"
"""A name may go on to say in which form it has the secret. In `base64`, 64 is no letter."""

_REMARK = r"(?:\([^/]*\))?"
"""As in a spreadsheet's column `Password (admin)`."""

_SETTING = re.compile(r"(?i:max|min|num|total|allow|permit)(?:[^A-Za-z]|(?<=[a-z])[A-Z])")
"""How a name starts that counts or permits secrets, as `PermitEmptyPasswords` does."""


def _name(start: str, gap: str) -> str:
    """`start` matches before a whole name, and `gap` is what may stand between its words."""
    return f"(?:{start}{_WHOLE_NAMES}|{_ENDINGS.replace('_', gap)}){_FORMS.replace('_', gap)}"


MAY_BE_NAMED = f"(?i){_name('(?:^|/)', '[^a-z/]*')}{_REMARK}(?:/|$)"
"""Matches every name of a secret, every path with one in it, and little else."""

MAY_BE_A_VARIABLE = (
    r"(?i)/[^/]*(?:(?:env|header|param|var)[^/]*/[0-9]+/value|(?:arg[sv]|command)/[1-9][0-9]*)$"
)
"""A value at such a path is taken for a secret where the name or flag next to it is not at hand."""

_QUOTE = r"""\\*["']"""
_IN_TEXT = _name(r"(?:^|--|[\s\"';,?&<])", "[-_. 0-9]*")
SECRET_TEXT = "(?i)" + "|".join(
    (
        "-----BEGIN [a-z0-9 ]*PRIVATE KEY",
        # A URL with a password. In `https://host:8443/@user` the digits are a port.
        r"://[^\s/:]*:(?:[^\s/]+|[0-9]*[^\s/0-9]\S*)@",
        # The connection strings of MySQL for Go and of Oracle, and all that are made of name=value.
        r"^[^\s:]+:\S+@(?:tcp|unix)\(|jdbc:oracle:\w+:[^\s/@]+/\S+@",
        rf"(?:{_IN_TEXT}|[;?&]\s*(?:key|sig))\s*=\s*[^\s;&]",
        # A command's argument, a header, an element of XML, and a line of YAML among others.
        rf"--[a-z-]*{_ENDINGS.replace('_', '-?')} [^\s-]|authorization: \S|^bearer [^\s]+$",
        rf"{_IN_TEXT}(?:>[^<\s]|: \S.*\n)|\n[ \w.-]*{_IN_TEXT}: \S",
        # Commands whose flags, and lines of configuration whose words, do not say so.
        r"(?:mysql|mariadb)[a-z-]*(?: .*)? (?-i:-p)\S|curl(?: .*)? (?:-u ?|--user )[^\s:]*:\S",
        r"(?m:^)\s*(?:requirepass|masterauth|snmp-server community|r[ow]community6?) +\S",
        r"(?m:^)\s*(?:enable|username \S+(?: privilege [0-9]+)?) (?:password|secret) +\S",
        # JSON, also if it is cut short or lies in another string of JSON.
        rf"{_IN_TEXT}{_QUOTE}\s*:",
        rf"""["']--?(?:{_WHOLE_NAMES}|[a-z0-9_.-]*{_IN_TEXT}){_QUOTE}\s*,\s*{_QUOTE}[^-]""",
        rf"""["'](?:name|key){_QUOTE}\s*:\s*(?:{_QUOTE}[^"']*)?{_IN_TEXT}{_QUOTE}""",
    )
)


def is_secret_name(key: str) -> bool:
    """Goes by how a name ends, as a setting about a secret is none."""
    return _matcher(MAY_BE_NAMED)(key.replace("/", " ")) and not _SETTING.match(key)


def is_secret_text(text: str) -> bool:
    return bool(text) and _matcher(SECRET_TEXT)(text)


_matcher = cache(regexes.matcher)
"""Unlike the users' expressions, these two are kept."""
