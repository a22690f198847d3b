"""Finds the id, the time, the sides and the labels among the fields of some records."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

from pipeline.read.records.flat import OBSERVED_WORDS, TARGET_WORDS
from pipeline.secrets.defaults import is_secret_name, is_secret_text
from pipeline.syntax.pointers import Pointer
from pipeline.syntax.values import seconds_since_1970

NEARLY_ALL = 0.9
_DEEPEST, _MOST_FIELDS, _LONGEST_LABEL = 3, 2000, 100

_ID_NAMES = (
    r"(?!(event|message|request|trace|row|run|batch)id$).+id|(display|full|friendly)name",
    r"id|uuid|guid|name",
    r"(ps|dns|inventory)?(host|node|computer|machine|server|instance|minion)(id|identifier|name)?"
    r"|fqdn|mac(address)?",
    r"(device|thing|asset|unit)(id|name|tag|number)?|serial(number|no|nr)?|sn|imei|deveui",
    r"docid",
)
"""From the least telling to the most, in lower case and with letters alone."""
_ROW_ID, _HOST, _DEVICE = 2, 3, 4
"""Ranks in `_ID_NAMES`, which count from 1."""
_LABEL_NAMES = re.compile(
    r"model|site|role|region|location|cluster|type|group|env(ironment)?|zone|platform|vendor"
    r"|manufacturer|product|rack|datacent(er|re)|tenant|customer|kind|class|family|sku|query"
)
_TIME_NAMES = re.compile(r"ts|at|seq(uence)?|.*(time(stamp)?|date|updated|seen|modified)(at|ms)?")
_NO_TIME = re.compile(r".*(up|run|life|idle)time.*|.*(created|installed|expir).*")
_NUMBER = re.compile(r"[+-]?[0-9]*[.,]?[0-9]+([eE][+-]?[0-9]+)?")


class Number(str):
    """A number of JSON, as it was written."""


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text))


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def rank_as_id(name: str) -> int:
    """0 if it is not named like one."""
    ranks = (rank for rank, names in enumerate(_ID_NAMES, 1) if re.fullmatch(names, _letters(name)))
    return max(ranks, default=0)


def is_named_as_label(name: str) -> bool:
    words = re.findall(r"[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return any(map(_LABEL_NAMES.fullmatch, words))


class Fields:
    """The values that most records have near their top, a column at a time."""

    def __init__(self, records: Sequence[dict[str, Any]]) -> None:
        self.records = records
        self.columns: dict[Pointer, list[Any]] = dict(islice(_columns(records, ()), _MOST_FIELDS))

    @cached_property
    def objects(self) -> list[Pointer]:
        return [at for at in self.columns if self._share(at, dict) > 0.5]

    @cached_property
    def scalars(self) -> list[Pointer]:
        """Text and numbers, from the top down. None may be a secret, as some become labels."""
        return self._open_ones(str | int)

    @cached_property
    def lists(self) -> list[Pointer]:
        return self._open_ones(list)

    def _open_ones(self, type_: Any) -> list[Pointer]:
        found = [
            at
            for at, values in self.columns.items()
            if self._share(at, type_) > 0.5
            and not any(map(is_secret_name, at))
            and not any(is_secret_text(str(value)) for value in values[:20] if value)
        ]
        return sorted(found, key=len)

    def texts(self, at: Pointer) -> list[str | None]:
        return [str(one) if isinstance(one, str | int) else None for one in self.columns[at]]

    def values(self, at: Pointer) -> set[str]:
        """Those of a list are its elements."""
        lists = (one if isinstance(one, list) else [one] for one in self.columns[at])
        return {str(one) for each in lists for one in each if isinstance(one, str | int)}

    def distinct(self, parts: Sequence[Pointer]) -> int:
        return len(set(zip(*map(self.texts, parts), strict=True)))

    def are_distinct(self, parts: Sequence[Pointer]) -> bool:
        """A record with none of the parts does not count: it would be a reject."""
        rows = [row for row in zip(*map(self.texts, parts), strict=True) if any(row)]
        return len(set(rows)) == len(rows)

    def _share(self, at: Pointer, type_: Any) -> float:
        return sum(isinstance(value, type_) for value in self.columns[at]) / len(self.records)


def _columns(objects: Sequence[Any], above: Pointer) -> Iterator[tuple[Pointer, list[Any]]]:
    uses = Counter(key for one in objects if isinstance(one, dict) for key in one)
    found = [
        ((*above, key), [one.get(key) if isinstance(one, dict) else None for one in objects])
        for key, count in islice(uses.items(), _MOST_FIELDS)
        if 2 * count > len(objects)
    ]
    yield from found
    for pointer, values in found if len(above) + 1 < _DEEPEST else ():
        yield from _columns(values, pointer)


def find_sides(fields: Fields) -> tuple[Pointer | None, Pointer | None]:
    """Returns the objects that are named like a target, and like what was observed."""

    def named(words: str) -> Pointer | None:
        pattern = rf"(the)?({words})(state|config|configuration|properties|json|doc|document)?"
        fitting = (at for at in fields.objects if re.fullmatch(pattern, _letters(at[-1])))
        return min(fitting, key=len, default=None)

    return named(f"{TARGET_WORDS}|want"), named(f"{OBSERVED_WORDS}|have|got|live")


class Identity(NamedTuple):
    parts: list[Pointer]
    latest_by: Pointer | None = None
    repeats: int = 0
    """How many records have the id of an earlier one, with nothing to order them."""


def find_id(fields: Fields, outside: Sequence[Pointer] = ()) -> Identity | None:
    """A field that is named like an id and never repeats, or else the least that tells all apart.

    What lies `outside`, as in a side, is not looked at.
    """
    scalars = [at for at in fields.scalars if not any(at[: len(one)] == one for one in outside)]
    usable = [at for at in scalars if _may_be_an_id(fields.columns[at])]
    named = sorted(filter(_rank, usable), key=lambda at: (-_rank(at), len(at)))
    unique = next((at for at in named if fields.are_distinct([at])), None)
    if named and named[0] != unique and _rank(named[0]) >= _least_rank_to_repeat(unique):
        found = _told_apart(fields, named[0], scalars)
        if found and (found.latest_by or not unique):
            return found
    if unique:
        return Identity([unique])
    # A table's first column is its key, whatever the language of its name.
    first = next(iter(fields.columns), None)
    return Identity([first]) if first in usable and fields.are_distinct([first]) else None


def _rank(at: Pointer) -> int:
    """`/host/name` is as good as `/hostname`."""
    whole = rank_as_id("".join(at[-2:]))
    return max(rank_as_id(at[-1]), whole if whole >= _HOST else 0)


def _least_rank_to_repeat(unique: Pointer | None) -> float:
    """A table of readings has an `id` for each row, and names its device beside that.

    But a `host` beside an `id` may be the one on which many devices run. `_id` is a database's own.
    """
    ranks = {"_id": _HOST, "id": _DEVICE, "uuid": _DEVICE}
    return _ROW_ID if unique is None else ranks.get(unique[-1].lower(), math.inf)


def _may_be_an_id(values: Sequence[Any]) -> bool:
    fitting = [
        value
        for value in values
        if type(value) in (str, int) or (type(value) is Number and value.lstrip("-").isdigit())
    ]
    return len(fitting) >= NEARLY_ALL * len(values) and not _is_a_time(fitting[0])


def _is_a_time(value: object) -> bool:
    return isinstance(value, str) and seconds_since_1970(value) is not None


def _told_apart(fields: Fields, at: Pointer, scalars: Sequence[Pointer]) -> Identity | None:
    others = [other for other in label_fields(fields) if other in scalars and other != at]
    kinds = [
        other
        for other in others
        if fields.distinct([at, other]) > 1.5 * fields.distinct([at])
        and (rank_as_id(other[-1]) or other[-1] == "query" or _decides_the_shape(fields, other))
    ]
    parts = [at, *kinds[:1]]
    if fields.are_distinct(parts):
        return Identity(parts)
    if time := time_that_tells_apart(fields, parts):
        return Identity(parts, time)
    repeats = len(fields.records) - fields.distinct(parts)
    if repeats <= max(1, (1 - NEARLY_ALL) * len(fields.records)):
        return Identity(parts, repeats=repeats)
    second = next((other for other in others if fields.are_distinct([at, other])), None)
    return Identity([at, second]) if second else None


def time_that_tells_apart(fields: Fields, ids: Sequence[Pointer]) -> Pointer | None:
    return next((time for time in times(fields) if fields.are_distinct([*ids, time])), None)


def _decides_the_shape(fields: Fields, kind: Pointer) -> bool:
    """As the name of a query does, where each host has a line for each query."""
    shapes = defaultdict(set)
    for record, value in zip(fields.records, fields.texts(kind), strict=True):
        inner = (key for one in record.values() if isinstance(one, dict) for key in one)
        shapes[value].add(frozenset([*record, *inner]))
    return sum(map(len, shapes.values())) == len(set[frozenset[str]]().union(*shapes.values()))


def times(fields: Fields) -> list[Pointer]:
    """Returns the fields that may say when a record was taken, the likeliest first."""

    def is_named(at: Pointer) -> bool:
        return bool(_TIME_NAMES.fullmatch(_letters(at[-1])))

    def holds_times(at: Pointer) -> bool:
        some = list(islice(filter(None, fields.texts(at)), 50))
        return all(map(_is_a_time, some)) or (is_named(at) and all(map(is_number, some)))

    found = (at for at in fields.scalars if not _NO_TIME.fullmatch(_letters(at[-1])))
    return sorted(filter(holds_times, found), key=lambda at: not is_named(at))


def label_fields(fields: Fields) -> list[Pointer]:
    """Returns those with a few short texts that many records share, the best named first."""

    def is_a_label(at: Pointer) -> bool:
        values = [value for value in fields.columns[at] if value is not None]
        distinct = set(values) if all(type(value) is str for value in values) else set()
        is_shared = len(distinct) <= max(len(values) // 2, 2 * is_named_as_label(at[-1]))
        return (
            len(distinct) > 1
            and is_shared
            and all(len(text) <= _LONGEST_LABEL and not is_secret_text(text) for text in distinct)
            and not _is_a_time(values[0])
            and (is_named_as_label(at[-1]) or not all(map(is_number, distinct)))
        )

    return sorted(filter(is_a_label, fields.scalars), key=lambda at: not is_named_as_label(at[-1]))
