"""Which parts of a rules file came into play. `advice` names the others."""

from dataclasses import dataclass, field
from typing import NamedTuple

from pipeline.base.tally import Tally
from pipeline.rules.options import ArrayNaming


class EntryCheck(NamedTuple):
    """An entry of `tolerances`, by its pattern and by what its kind of check needs."""

    field: str
    needs: str


@dataclass
class Usage(Tally):
    overrides: set[int] = field(default_factory=set)
    """The positions of the overrides that applied to a document."""
    waivers: set[int] = field(default_factory=set)
    """The numbers of the waivers whose ids and labels matched a document."""
    path_patterns: set[str] = field(default_factory=set)
    """The patterns that matched a row's path, or as secrets and expectations, a container."""
    secret_patterns: set[str] = field(default_factory=set)
    """Those that matched a secret path."""
    expectations_chosen: set[str] = field(default_factory=set)
    """The patterns of the expectations that won a path that is not ignored."""
    expectations_applied: set[str] = field(default_factory=set)
    """Those that judged a row."""
    checks_chosen: set[EntryCheck] = field(default_factory=set)
    """The entries that won a path that is not ignored."""
    checks_applied: set[EntryCheck] = field(default_factory=set)
    """Those that judged a row."""
    types_met: set[tuple[EntryCheck, str, str]] = field(default_factory=set)
    """The target and observed types that an entry met, in the batches where it judged no row."""
    array_patterns: set[str] = field(default_factory=set)
    """The patterns that matched an array."""
    namings_tried: set[ArrayNaming] = field(default_factory=set)
    """The entries of `arrays` that won an array with elements."""
    namings_applied: set[ArrayNaming] = field(default_factory=set)
    """Those that gave an element a name."""
