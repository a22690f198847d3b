"""The rules: their options, how they are validated, and which of them apply to a path."""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any

FileOrOptions = str | PathLike[str] | Mapping[str, Any]
RulesSource = FileOrOptions | Sequence[FileOrOptions] | None
"""How a caller gives rules. It is defined here so that `--help` need not load the validation."""
