r"""What is secret by default: a value with a name like a secret's, and text that holds a secret.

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

NAME_MEMBERS = ("name", "key")
VALUE_MEMBERS = ("value", "values")
"""The members of a variable, as in `{"name": "DB_PASSWORD", "value": "hunter2"}`."""
NAME_MEMBER_REGEX, VALUE_MEMBER_REGEX = "|".join(NAME_MEMBERS), "|".join(VALUE_MEMBERS)

_WORDS_BEFORE_KEY = (
    "access|account|activation|admin|aes|api|app|apps|auth|authentication|authorization|client"
    "|decryption|deploy|device|encryption|hmac|licen[cs]e|master|network|nwk|nwks|primary|priv"
    "|private|radius|recovery|root|sas|secondary|secret|server|session|shared|signing|ssh|ssl"
    "|subscription|symmetric|tacacs|tls|wep|wifi|wlan|wpa"
)
_WORDS_BEFORE_PASS = (
    "admin|ap|auth|become|bind|broker|db|default|ftp|key|login|mail|mongo|mqtt|postgres|redis"
    "|require|root|sim|smtp|sql|ssh|store|user|vpn|wifi|wlan"
)
_ENDINGS = (
    "(?:pass_(?:word|wd|phrase|code)|pwd|secret|token|credential|cred|psk|jwt|authorization"
    f"|pin_code|community|connection_string|dockerconfigjson|(?:{_WORDS_BEFORE_KEY})_key"
    f"|(?:{_WORDS_BEFORE_PASS})_(?:pass|pw|pin))s?"
)
_WHOLE_NAMES = "(?:pass|pin|pw)"
"""Secret only as a whole name: `low_pass` and `relay_pin` are no secrets."""
_FORM = "(?:_(?:hash|hex|pem|base|b|data|value|string|encrypted|plain|old|new))?_"
"""An optional suffix for the secret's form, as in `psk_hex`. Digits are a gap: `base` is base64."""

_REMARK = r"(?:\([^/]*\))?"
"""An optional remark in brackets, as in the spreadsheet column `Password (admin)`."""

_SETTING_PREFIX = re.compile(r"(?i:max|min|num|total|allow|permit)(?:[^A-Za-z]|(?<=[a-z])[A-Z])")
"""The start of a setting that counts or permits secrets, such as `PermitEmptyPasswords`."""


def _name_regex(start: str, gap: str) -> str:
    """Builds the regex of secret names. `start` precedes a whole name; `gap` separates words."""
    return f"(?:{start}{_WHOLE_NAMES}|{_ENDINGS.replace('_', gap)}){_FORM.replace('_', gap)}"


MAY_BE_SECRET_NAME = f"(?i){_name_regex('(?:^|/)', '[^a-z/]*')}{_REMARK}(?:/|$)"
"""Matches every secret name, every path that contains one, and little else."""

MAY_BE_A_VARIABLE = (
    f"(?i)/[^/]*(?:(?:env|header|param|var)[^/]*/[0-9]+/(?:{VALUE_MEMBER_REGEX})(?:/|$)"
    "|(?:arg[sv]|command)/[1-9][0-9]*$)"
)
"""Paths of variables and arguments. They count as secret when their name or flag is unknown."""

_QUOTE = r"""\\*["']"""
_IN_TEXT = _name_regex(r"(?:^|--|[\s\"';,?&<])", "[-_. 0-9]*")
SECRET_TEXT = "(?i)" + "|".join(
    (
        "-----BEGIN [a-z0-9 ]*PRIVATE KEY",
        # A URL with a password. In `https://host:8443/@user` the digits are a port.
        r"://[^\s/:]*:(?:[^\s/]+|[0-9]*[^\s/0-9]\S*)@",
        # The connection strings of MySQL for Go and of Oracle, and any made of name=value.
        r"^[^\s:]+:\S+@(?:tcp|unix)\(|jdbc:oracle:\w+:[^\s/@]+/\S+@",
        rf"(?:{_IN_TEXT}|[;?&]\s*(?:key|sig))\s*=\s*[^\s;&]",
        # A command's argument, an HTTP header, an XML element, and a line of multi-line YAML.
        rf"--[a-z-]*{_ENDINGS.replace('_', '-?')} [^\s-]|authorization: \S|^bearer [^\s]+$",
        rf"{_IN_TEXT}(?:>[^<\s]|: \S.*\n)|\n[ \w.-]*{_IN_TEXT}: \S",
        # Commands and configuration lines that hold a secret without a secret name.
        r"(?:mysql|mariadb)[a-z-]*(?: .*)? (?-i:-p)\S|curl(?: .*)? (?:-u ?|--user )[^\s:]*:\S",
        r"(?m:^)\s*(?:requirepass|masterauth|snmp-server community|r[ow]community6?) +\S",
        r"(?m:^)\s*(?:enable|username \S+(?: privilege [0-9]+)?) (?:password|secret) +\S",
        # JSON, even if truncated or nested in another JSON string.
        rf"{_IN_TEXT}{_QUOTE}\s*:",
        rf"""["']--?(?:{_WHOLE_NAMES}|[a-z0-9_.-]*{_IN_TEXT}){_QUOTE}\s*,\s*{_QUOTE}[^-]""",
        rf"""["'](?:{NAME_MEMBER_REGEX}){_QUOTE}\s*:\s*"""
        rf"""(?:{_QUOTE}[^"']*)?{_IN_TEXT}{_QUOTE}""",
    )
)
_cached_matcher = cache(regexes.matcher)
"""The default expressions are compiled once and kept, unlike those that users write."""


def is_secret_name(key: str) -> bool:
    """Whether a key names a secret. Only its ending counts, so `token_ttl` does not."""
    has_secret_ending = _cached_matcher(MAY_BE_SECRET_NAME)(key.replace("/", " "))
    return has_secret_ending and not _SETTING_PREFIX.match(key)


def is_secret_text(text: str) -> bool:
    return bool(text) and _cached_matcher(SECRET_TEXT)(text)
