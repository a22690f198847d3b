"""Which parts of the rules came into play. `advice` names the others."""

from dataclasses import dataclass, field

from pipeline.base.tally import Tally
from pipeline.rules.options import ArrayNaming


@dataclass
class Usage(Tally):
    overrides: set[int] = field(default_factory=set)
    """The positions of the overrides that applied to a document."""
    path_patterns: set[str] = field(default_factory=set)
    """The patterns that matched a row's path."""
    array_patterns: set[str] = field(default_factory=set)
    """The patterns that matched an array."""
    namings_tried: set[ArrayNaming] = field(default_factory=set)
    """The entries of `arrays` that won an array with elements."""
    namings_applied: set[ArrayNaming] = field(default_factory=set)
    """Those that gave an element a name."""
