"""What a task counted and noticed. Tallies add up, and stay small whatever the input."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields
from itertools import islice
from typing import Self

_NAMES_KEPT = 40
_LONGEST_NAME = 300


class Names:
    """The first few distinct names, in the order in which they were seen."""

    def __init__(self, most: int = _NAMES_KEPT) -> None:
        self._most = most
        self._names: dict[str, None] = {}

    def __iadd__(self, names: Iterable[str]) -> Self:
        if len(self._names) < self._most:
            self._names.update((name[:_LONGEST_NAME], None) for name in islice(names, self._most))
        return self

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


@dataclass
class Tally:
    """`+=` adds field by field: numbers, counters, `Names` and tallies add up, and sets unite."""

    def __iadd__(self, other: Self) -> Self:
        for field in fields(self):
            mine, theirs = getattr(self, field.name), getattr(other, field.name)
            if isinstance(mine, set):
                mine |= theirs
            else:
                mine += theirs
            setattr(self, field.name, mine)
        return self
