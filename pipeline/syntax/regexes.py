"""Users' regular expressions, which run in linear time.

They go to Rust's `regex` crate, the engine behind both Pydantic and Polars. So an expression that
is valid here means the same in a Polars expression.

>>> matcher(whole("SN-[0-9]+|none"))("SN-42x"), matcher(at_start("SN-[0-9]+|none"))("SN-42x")
(False, True)
"""

import re
from collections.abc import Callable
from functools import cache, lru_cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import polars as pl

Matcher = Callable[[str], bool]

_GROUPS = 4
MIB_TOGETHER = 10 * _GROUPS
"""The crate compiles up to 10 MiB at once. That is about 200 of `\\w`, which knows all scripts."""
_AT_A_TIME = 25
REFERENCE = re.compile(r"\$(?:\$|([0-9]+)|\{(\w+)\}|(\w+))", re.ASCII)
"""To a group, in a replacement."""
_GROUP_NAME = re.compile(r"\(\?P?<[\w.]+>")


def grouped(expression: str) -> str:
    """The line break ends any comment at the expression's end. After `(?x)` it matches nothing."""
    return f"(?:{expression}(?x)\n)"


def at_start(expression: str) -> str:
    return f"^{grouped(expression)}"


def whole(expression: str) -> str:
    return f"{at_start(expression)}$"


@lru_cache(maxsize=8)
def matcher(expression: str) -> Matcher:
    """Few are remembered, as each may take megabytes."""
    return _compile(expression)


def replaced(texts: "pl.Series", expression: str, to: str) -> "pl.Series":
    """Replaces the first match in each."""
    # To Rust, `$1m` would be the group that is named `1m`.
    to = REFERENCE.sub(lambda found: f"${{{found[1]}}}" if found[1] else found[0], to)
    return texts.str.replace(grouped(expression), to)


def replaced_in(text: str, expression: str, to: str) -> str:
    """To see that there is no match takes a hundredth of the time of a call to Polars."""
    import polars as pl

    has_a_match = _of_a_rewrite(expression)(text)
    return str(replaced(pl.Series([text]), expression, to).item()) if has_a_match else text


@cache
def _of_a_rewrite(expression: str) -> Matcher:
    return _compile(grouped(expression))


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
def checked(expression: str) -> str:
    """Brackets that do not pair, as in `a)|(b`, show only when it is compiled by itself."""
    _compile(expression)
    _compile(whole(expression))
    return expression


@lru_cache(maxsize=256)
def fit_together(expressions: frozenset[str]) -> bool:
    r"""Whether they compile within `MIB_TOGETHER`. Those that are not valid take no room.

    The crate tells no size, only whether it is over its limit. So they are dealt into groups, and
    each group is compiled as one expression, in any case as paths with folded names need it.

    >>> [fit_together(frozenset(rf"\w{{{size}}}{n}" for n in range(20))) for size in (1, 100)]
    [True, False]
    """
    # Two of them may give a group the same name. What is repeated no times is only parsed.
    unnamed = (grouped(_GROUP_NAME.sub("(", expression)) for expression in sorted(expressions))
    valid = [expression for expression in unnamed if _compiles(expression + "{0}")]
    groups = (valid[start::_GROUPS] for start in range(_GROUPS))
    # A group grows in steps, as the limit does not hold for the memory that parsing takes.
    return all(
        _compiles("(?i)" + "".join(group[: start + _AT_A_TIME]))
        for group in groups
        for start in range(0, len(group), _AT_A_TIME)
    )


def _compiles(expression: str) -> bool:
    try:
        _compile(expression)
    except ValueError:
        return False
    return True
