"""Tries a key on the sample's arrays: pairs their elements by it, and counts what then agrees."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import NamedTuple

from pipeline.suggest.names import is_secret_name
from pipeline.suggest.proposals import A_FEW, MOST

Leaves = dict[str, str]
"""A container or a scalar: each of its values, by the path from there."""
Children = dict[str, Leaves]
Key = tuple[str, ...]
"""The paths, from an element, of the values that name it. `("",)` is the element itself."""

USUAL_KEYS = ("/id", "/name", "/key")
FEWEST_REORDERED = 5
"""Each such device shows several elements, so fewer will do than for a value."""

_MEMBERS_COMBINED = 8
_NUMBERED = "~#"


class Opened(NamedTuple):
    """A container of one device, with each side's children by their index, key or name."""

    doc: int
    target: Children
    observed: Children

    @property
    def agreeing(self) -> int:
        both = self.target.keys() & self.observed.keys()
        return sum(len(self.target[one].items() & self.observed[one].items()) for one in both)

    @property
    def paired(self) -> int:
        """The paths that both sides have. Each is one row of a report, in place of two."""
        both = self.target.keys() & self.observed.keys()
        return sum(len(self.target[one].keys() & self.observed[one].keys()) for one in both)


@dataclass
class Trial:
    key: Key
    named: list[Opened] = field(default_factory=list)
    """The arrays, with their elements by name."""
    numbered: int = 0
    """The elements whose name is lacking or repeated."""
    gain: int = 0
    """How many more leaves agree than by position."""
    more_rows: int = 0
    """Elements that find no partner by name are all missing, or all unexpected."""
    unlike: int = 0
    """The target's elements whose position holds another name."""
    moved: int = 0
    """Those of them that stand elsewhere."""
    devices: set[int] = field(default_factory=set)
    """Those with such an element."""
    orders: Counter[tuple[str | None, ...]] = field(default_factory=Counter)

    def add(self, array: Opened, in_target: dict[str, str], in_observed: dict[str, str]) -> None:
        """Takes each side's indexes by name."""
        named = Opened(
            array.doc,
            {name: array.target[index] for name, index in in_target.items()},
            {name: array.observed[index] for name, index in in_observed.items()},
        )
        self.named.append(named)
        self.numbered += sum(_NUMBERED in name for name in (*in_target, *in_observed))
        places = {index: in_observed.get(name) for name, index in in_target.items()}
        unlike = [to for index, to in places.items() if index in array.observed and to != index]
        self.unlike += len(unlike)
        self.more_rows += array.paired - named.paired if unlike else 0
        if moved := len(unlike) - unlike.count(None):
            self.moved += moved
            self.gain += named.agreeing - array.agreeing
            self.devices.add(array.doc)
            self.orders[tuple(places[index] for index in sorted(places))] += 1


def best_key(arrays: Sequence[Opened], *, only_deviations: bool) -> Trial | None:
    """Returns the trial of the key under which most leaves agree: one member, or else two."""
    elements = [one for array in arrays for one in array.target.values()]
    uses = Counter(path for one in elements for path in one if path.count("/") <= 1)
    least = len(elements) * (A_FEW if only_deviations else 1 - A_FEW)
    members = sorted(path for path in uses if uses[path] >= least and not is_secret_name(path))
    found = [_trial((path,), arrays, only_deviations) for path in members]
    best = max(filter(None, found), key=_merit, default=None)
    if best is None or best.numbered:
        varied = sorted(members, key=lambda path: -len({one.get(path) for one in elements}))
        pairs = combinations(filter(None, varied[:_MEMBERS_COMBINED]), 2)
        found += (_trial(key, arrays, only_deviations) for key in pairs)
    return max(filter(None, found), key=_merit, default=None)


def _trial(key: Key, arrays: Sequence[Opened], only_deviations: bool) -> Trial | None:
    trial = Trial(key)
    elements = sum(len(array.target) + len(array.observed) for array in arrays)
    # Scalars that repeat are flags or levels, whose places matter.
    most_numbered = elements * (A_FEW if key == ("",) else 1 / 3)
    for array in arrays:
        in_target = _indexes(key, array.target, array.observed if only_deviations else {})
        in_observed = _indexes(key, array.observed, array.target if only_deviations else {})
        trial.add(array, in_target, in_observed)
        if trial.numbered > most_numbered:
            return None
    is_sound = trial.gain > 0 and trial.moved >= MOST * trial.unlike
    return trial if is_sound and len(trial.devices) >= FEWEST_REORDERED else None


def _indexes(key: Key, side: Children, other_side: Children) -> dict[str, str]:
    """Returns the elements' indexes by name. Those with none of their own are numbered."""
    indexes: dict[str, str] = {}
    uses: dict[str, int] = {}
    for index in sorted(side, key=lambda one: (len(one), one)):
        element, name = side[index], _NUMBERED
        if all(path in element for path in key):
            name = ",".join(element[path] for path in key)
        elif index in other_side and not all(path in other_side[index] for path in key):
            # Under --only-deviations, a name with no row is the same on both sides.
            name = f"at {index}"
        uses[name] = uses.get(name, 0) + 1
        indexes[name if uses[name] == 1 else f"{name}{_NUMBERED}{uses[name]}"] = index
    return indexes


def _merit(trial: Trial) -> tuple[int, int, bool, bool]:
    return trial.gain, -len(trial.key), trial.key == ("/id",), trial.key[0] in USUAL_KEYS
