"""What a platform's adapter has to say about its records."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from pipeline.read.records.raw import Members, Value

Refusals = tuple[tuple[str, int], ...]
"""The paths at which a device says that it refused the desired value, each with its code."""


class Twin(NamedTuple):
    """The sides of one document. One that is absent or null counts as `{}`."""

    target: Value | None
    observed: Value | None
    suffix: str = ""
    """Added to the thing's name, where a thing has several documents."""
    refusals: Refusals = ()


@dataclass(frozen=True, kw_only=True)
class Preset:
    name_of: Callable[[Members], str | None]
    twins_of: Callable[[Members], list[Twin]]
    max_fields: int
    """Enough for the platform's largest document, at two bytes a leaf."""
    bodies: tuple[str, ...]
    """The members that hold a thing's sides."""
    ids: tuple[str, ...]
    details: tuple[str, ...]
    """The platform's other members. By them a thing with no body is told from an error."""
    telltales: tuple[str, ...]
    """The members by which to suggest this preset."""
    page: str | None = None
    """The member that lists the things, in a page of search results."""
    next_page: tuple[str, ...] = ()
    """The members that every page but the last has one of."""
    secret: str | None = None
    """A member that is dropped before any pointer can reach it."""
    named_after_file: bool = False

    @property
    def rules(self) -> dict[str, Any]:
        """A device normally reports more than is desired of it, but an array is one value."""
        return {"allow_unexpected": "members", "max_fields": self.max_fields}
