"""Users' regular expressions, which run in linear time.

They go to Rust's `regex` crate, the engine behind both Pydantic and Polars. So an expression that
is valid here means the same in a Polars expression.

>>> serial = "SN-[0-9]+|none"
>>> matcher(anchor_both_ends(serial))("SN-42x"), matcher(anchor_start(serial))("SN-42x")
(False, True)
"""

import re
from collections.abc import Callable
from functools import cache, lru_cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import polars as pl

Matcher = Callable[[str], bool]

_PARTITIONS = 4
MAX_TOTAL_MIB = 10 * _PARTITIONS
"""The crate compiles up to 10 MiB at once. That is about 200 of `\\w`, which knows all scripts."""
_EXPRESSIONS_PER_STEP = 25
GROUP_REFERENCE = re.compile(r"\$(?:\$|([0-9]+)|\{(\w+)\}|(\w+))", re.ASCII)
"""A reference to a group in a replacement, such as `$1` or `${name}`."""
_GROUP_NAME = re.compile(r"\(\?P?<[\w.]+>")


def wrap_in_group(expression: str) -> str:
    """Wraps an expression in a group. The line break ends any `#` comment, and `(?x)` skips it."""
    return f"(?:{expression}(?x)\n)"


def anchor_start(expression: str) -> str:
    return f"^{wrap_in_group(expression)}"


def anchor_both_ends(expression: str) -> str:
    return f"{anchor_start(expression)}$"


@lru_cache(maxsize=8)
def matcher(expression: str) -> Matcher:
    """Compiles an expression. Few are cached, as each may take megabytes."""
    return _compile(expression)


def replace_first(texts: "pl.Series", expression: str, to: str) -> "pl.Series":
    """Replaces the first match in each text."""
    # To Rust, `$1m` would be the group that is named `1m`.
    to = GROUP_REFERENCE.sub(lambda match: f"${{{match[1]}}}" if match[1] else match[0], to)
    return texts.str.replace(wrap_in_group(expression), to)


def replace_first_in_text(text: str, expression: str, to: str) -> str:
    """Replaces the first match. Testing for one takes a hundredth of the time of a Polars call."""
    import polars as pl

    has_a_match = _rewrite_matcher(expression)(text)
    return str(replace_first(pl.Series([text]), expression, to).item()) if has_a_match else text


@cache
def _rewrite_matcher(expression: str) -> Matcher:
    return _compile(wrap_in_group(expression))


def _compile(expression: str) -> Matcher:
    """Raises a `ValueError` that does not quote the expression, which may hold a secret."""
    from pydantic_core import SchemaError, SchemaValidator, core_schema

    try:
        return SchemaValidator(core_schema.str_schema(pattern=expression)).isinstance_python
    except SchemaError as error:
        last_line = str(error).rstrip().rpartition("\n")[2].strip()
        cause = (
            last_line.removeprefix("error: ") if last_line.startswith("error: ") else "too large"
        )
        raise ValueError(f"bad regular expression: {cause}") from None


@lru_cache(maxsize=4096)
def validate_regex(expression: str) -> str:
    """Raises for a bad expression. It is compiled alone too, as `a)|(b` is valid in a group."""
    _compile(expression)
    _compile(anchor_both_ends(expression))
    return expression


@lru_cache(maxsize=256)
def fit_together(expressions: frozenset[str]) -> bool:
    r"""Whether the valid expressions together compile within `MAX_TOTAL_MIB`.

    The crate reports no size, only that its limit is passed. So the expressions are partitioned,
    and each partition is compiled as one, ignoring case as paths with folded names need.

    >>> [fit_together(frozenset(rf"\w{{{size}}}{n}" for n in range(20))) for size in (1, 100)]
    [True, False]
    """
    # Names are removed, as two expressions may use the same. With `{0}`, one is only parsed.
    unnamed = (
        wrap_in_group(_GROUP_NAME.sub("(", expression)) for expression in sorted(expressions)
    )
    valid = [expression for expression in unnamed if _compiles(expression + "{0}")]
    partitions = (valid[start::_PARTITIONS] for start in range(_PARTITIONS))
    # A partition grows in steps, as the limit does not hold for the memory that parsing takes.
    return all(
        _compiles("(?i)" + "".join(partition[: start + _EXPRESSIONS_PER_STEP]))
        for partition in partitions
        for start in range(0, len(partition), _EXPRESSIONS_PER_STEP)
    )


def _compiles(expression: str) -> bool:
    try:
        _compile(expression)
    except ValueError:
        return False
    return True
