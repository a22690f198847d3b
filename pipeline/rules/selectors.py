"""Which of many overrides or waivers are for a device, at a cost that hardly grows with them.

A set of them is an integer, with a bit for each. A label's value then rules out thousands at once.

>>> selectors = Selectors([[{"site": ["Oslo"]}], [{"site": ["Oslo"]}, {"model": ["AP"]}], []])
>>> members(selectors.matching({"site": "Oslo"}))
[0, 2]
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

LabelSelector = Mapping[str, Sequence[str]]

_VALUES_REMEMBERED = 1 << 14


def as_set(numbers: Iterable[int]) -> int:
    return sum(1 << number for number in set(numbers))


def members(bits: int) -> list[int]:
    found = []
    while bits:
        found.append(bits.bit_length() - 1)
        bits ^= 1 << found[-1]
    return found[::-1]


class Selectors:
    def __init__(self, selectors: Sequence[Sequence[LabelSelector]]) -> None:
        """Each selector has any number of `when`s, which all have to match."""
        self._all = (1 << len(selectors)) - 1
        naming = defaultdict[str, list[int]](list)
        self._by_value = defaultdict[tuple[str, str], list[int]](list)
        for number, whens in enumerate(selectors):
            for name in {name for when in whens for name in when}:
                naming[name].append(number)
                for value in set.intersection(*(set(when[name]) for when in whens if name in when)):
                    self._by_value[name, value].append(number)
        self._indifferent = {name: self._all ^ as_set(found) for name, found in naming.items()}
        self._accepting = lru_cache(_VALUES_REMEMBERED)(self._accept)

    @property
    def need_labels(self) -> bool:
        return bool(self._indifferent)

    def matching(self, labels: Mapping[str, str]) -> int:
        found = self._all
        for name, indifferent in self._indifferent.items():
            found &= self._accepting(name, labels[name]) if name in labels else indifferent
        return found

    def _accept(self, name: str, value: str) -> int:
        return self._indifferent[name] | as_set(self._by_value.get((name, value), ()))
