"""Users' regular expressions, which run in linear time.

They go to Rust's `regex` crate, the engine behind both Pydantic and Polars. So an expression that
is valid here means the same in a Polars expression.

>>> matcher(whole("SN-[0-9]+|none"))("SN-42x"), matcher(at_start("SN-[0-9]+|none"))("SN-42x")
(False, True)
"""

from collections.abc import Callable
from functools import lru_cache

Matcher = Callable[[str], bool]


def grouped(expression: str) -> str:
    """The line break ends any comment at the expression's end. After `(?x)` it matches nothing."""
    return f"(?:{expression}(?x)\n)"


def at_start(expression: str) -> str:
    return f"^{grouped(expression)}"


def whole(expression: str) -> str:
    return f"{at_start(expression)}$"


@lru_cache(maxsize=1024)
def matcher(expression: str) -> Matcher:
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


def checked(expression: str) -> str:
    """Brackets that do not pair, as in `a)|(b`, show only when it is compiled by itself."""
    matcher(expression)
    matcher(whole(expression))
    return expression
