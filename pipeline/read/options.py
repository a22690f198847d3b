"""Declares each option of `run` once, on its field of `Job` or `Layout`.

The command's flags, the job file's keys and its JSON Schema are all made from these.

>>> @dataclass
... class Settings:
...     id_at: Annotated[str | None, Option(OptionKind.POINTER, "P", "Where the id is.")] = None
>>> options_of(Settings)["id_at"].flag("id_at")
'--id-at'
"""

import os
from dataclasses import dataclass, fields, is_dataclass
from enum import Enum, auto
from typing import Annotated, Any, Protocol, get_origin, runtime_checkable

Path = str | os.PathLike[str]
STANDARD_INPUT = "-"


@runtime_checkable
class ArrowStream(Protocol):
    """Rows in any library: a frame, a table, a query's result."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


Input = Path | ArrowStream


class OptionKind(Enum):
    TEXT = auto()
    SCALAR = auto()
    """Text that YAML or TOML may take for a number or a date."""
    POINTER = auto()
    POINTERS = auto()
    PATH = auto()
    PATHS = auto()
    SWITCH = auto()
    COUNT = auto()
    DATE = auto()
    LABELS = auto()
    NAMES = auto()


@dataclass(frozen=True)
class Option:
    kind: OptionKind
    metavar: str | None
    help: str
    spelling: str | None = None
    """The flag, if it differs from the field's name. The positional argument has `""`."""
    choices: tuple[str, ...] = ()

    def flag(self, name: str) -> str:
        return "--" + name.replace("_", "-") if self.spelling is None else self.spelling


def options_of(settings: Any) -> dict[str, Option]:
    """Returns a dataclass's options by name. A nested dataclass is replaced by its own options."""
    found: dict[str, Option] = {}
    for field in fields(settings):
        if is_dataclass(field.type):
            found |= options_of(field.type)
        elif get_origin(field.type) is Annotated:
            found[field.name] = vars(field.type)["__metadata__"][0]
    return found
