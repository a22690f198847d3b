"""What a platform's adapter has to say about its records."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from pipeline.read.records.raw import Members, Value


class Twin(NamedTuple):
    """The sides of one document. One that is absent or null counts as `{}`."""

    target: Value | None
    observed: Value | None
    suffix: str = ""
    """Added to the thing's name, where a thing has several documents."""


@dataclass(frozen=True)
class Preset:
    name_of: Callable[[Members], str | None]
    twins_of: Callable[[Members], list[Twin]]
    max_fields: int
    """Enough for the platform's largest document, at two bytes a leaf."""
    fields: tuple[str, ...]
    """A thing has at least one of these."""
    page: str | None = None
    """The member that lists the things, in a page of search results."""
    secret: str | None = None
    """A member that is dropped before any pointer can reach it."""
    named_after_file: bool = False

    @property
    def telltales(self) -> set[str | None]:
        """The fields by which to suggest this preset. Anything may have an `id`."""
        return {*self.fields, self.page} - {"id", "deviceId"}

    @property
    def rules(self) -> dict[str, Any]:
        """A device normally reports more than is desired of it."""
        return {"allow_unexpected": True, "max_fields": self.max_fields}
