"""The headers by which a facilitator knows us: a fixed token, or the seller's own function.

A function's errors may quote a key, so only their type and their place are told.
"""

import inspect
import os
import pkgutil
import re
import sys
from collections.abc import Callable
from typing import Annotated, Literal

from pydantic import StringConstraints, TypeAdapter, ValidationError
from x402.http import AuthHeaders

from pipeline.base.errors import TransientError, UsageError, where_it_arose

Step = Literal["supported", "verify", "settle"]

_Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_-]+$")]
_Value = Annotated[str, StringConstraints(strip_whitespace=True, pattern=r"^[ -~]*$")]
_BY_STEP = TypeAdapter(dict[Step | Literal["list", "bazaar"], dict[_Name, _Value]])


class Credentials:
    def __init__(self, token: str, function: str | None) -> None:
        """`function` is a name such as `auth:headers`. It is tried once, to fail at the start."""
        if not re.fullmatch("[!-~]*", token):
            raise UsageError("TWINDIFF_FACILITATOR_TOKEN has a blank, or a character beyond ASCII")
        self._bearer = {"authorization": f"Bearer {token}"} if token else {}
        self._create_headers = dict if function is None else _imported(function)
        try:
            self.headers("supported")
        except TransientError as error:
            raise UsageError(str(error)) from error.__cause__

    def headers(self, step: Step) -> dict[str, str]:
        """Calls the function anew each time, as a signed token may be good for one call only."""
        try:
            given = self._create_headers()
        except (Exception, SystemExit) as error:
            raise TransientError(f"--facilitator-auth raised {where_it_arose(error)}") from error
        try:
            steps = _BY_STEP.validate_python(vars(given) if type(given) is AuthHeaders else given)
        except ValidationError:
            raise TransientError(
                "the function of --facilitator-auth has to return headers, in strings of ASCII, for"
                ' each call: {"verify": {"Authorization": "..."}, "settle": ..., "supported": ...}'
            ) from None
        # To the `x402` package, `list` is the older name of `supported`.
        headers = steps.get(step, steps.get("list", {}) if step == "supported" else {})
        return self._bearer | {name.lower(): value for name, value in headers.items()}


def _imported(name: str) -> Callable[[], object]:
    if not re.fullmatch(r"\w[\w.]*:\w[\w.]*", name) or ".py:" in name:
        raise UsageError("--facilitator-auth takes MODULE:FUNCTION, as auth:headers for auth.py")
    # Only for now, or the workers would import from the current folder too.
    sys.path.insert(0, folder := os.getcwd())
    try:
        function: Callable[[], object] = pkgutil.resolve_name(name)
    except (Exception, SystemExit) as error:
        is_about_names = isinstance(error, ImportError | AttributeError | SyntaxError)
        cause = error if is_about_names else where_it_arose(error)
        raise UsageError(f"--facilitator-auth cannot load {name}: {cause}") from error
    finally:
        sys.path.remove(folder)
    try:
        inspect.signature(function).bind()
    except (TypeError, ValueError):
        raise UsageError(f"{name} has to be a function that takes no arguments") from None
    if inspect.iscoroutinefunction(function):
        raise UsageError(f"{name} has to be a plain function, not an async one")
    return function
