"""The validated options, and which of them a path gets."""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any

_FileOrOptions = str | PathLike[str] | Mapping[str, Any]
RulesSource = _FileOrOptions | Sequence[_FileOrOptions] | None
"""How a caller gives rules. It stands here, so that `--help` need not load the validation."""
