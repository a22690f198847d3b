"""Which parts of a rules file came into play. `advice` names the others."""

from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple, Self

from pipeline.base.report_format import MOST_OWN_ARRAYS
from pipeline.base.tally import Tally
from pipeline.rules.options import ArrayNaming
from pipeline.rules.spellings import CompareAs, Default, Rewrite

Spells = Rewrite | CompareAs | Default | str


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
    """The patterns that matched a row's path."""
    container_patterns: set[str] = field(default_factory=set)
    """Those that bore on a row from a container above it, or as secrets or their mends."""
    secret_patterns: set[str] = field(default_factory=set)
    """Those that matched a secret path."""
    expectations_chosen: set[str] = field(default_factory=set)
    """The patterns of the expectations that won a path that is not ignored."""
    expectations_applied: set[str] = field(default_factory=set)
    """Those that judged a row."""
    expectations_doubted: set[str] = field(default_factory=set)
    """Those that met a value which they could not read."""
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
    namings_pairing: set[ArrayNaming] = field(default_factory=set)
    """Those that met an object or an array to pair."""
    spellings_tried: set[Spells] = field(default_factory=set)
    """Those of `rewrites`, `compare_as`, `defaults` and `json_strings` that met a value."""
    spellings_applied: set[Spells] = field(default_factory=set)
    """Those that could do something with one."""
    own_namings: set[ArrayNaming] = field(default_factory=set)
    """The records' own entries that gave names, or enough to show that they are too many."""

    def note_spelling(self, entry: Spells, *, has_applied: bool) -> None:
        self.spellings_tried.add(entry)
        if has_applied:
            self.spellings_applied.add(entry)

    def __iadd__(self, other: Self) -> Self:
        super().__iadd__(other)
        self.own_namings = set(islice(self.own_namings, MOST_OWN_ARRAYS + 1))
        return self
