"""Guesses which fields of sampled records are the id, the time, the two sides and the labels."""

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
_MAX_DEPTH, _MAX_FIELDS, _MAX_LABEL_LENGTH = 3, 2000, 100
_SECRET_CHECKS, _TIME_CHECKS = 20, 50  # So many of a field's first values are looked at.

_ID_NAMES = (
    r"(?!(event|message|request|trace|row|run|batch)id$).+id|(display|full|friendly)name",
    r"id|uuid|guid|name",
    r"(ps|dns|inventory)?(host|node|computer|machine|server|instance|minion)(id|identifier|name)?"
    r"|fqdn|mac(address)?",
    r"(device|thing|asset|unit)(id|name|tag|number)?|serial(number|no|nr)?|sn|imei|deveui",
    r"docid",
)
"""Names of ids, from the weakest hint to the strongest, in lower case and with no punctuation."""
_ROW_ID_RANK, _HOST_RANK, _DEVICE_RANK = 2, 3, 4  # Positions in `_ID_NAMES`, counted from 1.
_LABEL_NAMES = re.compile(
    r"model|site|role|region|location|cluster|type|group|env(ironment)?|zone|platform|vendor"
    r"|manufacturer|product|rack|datacent(er|re)|tenant|customer|kind|class|family|sku|query"
)
_TIME_NAMES = re.compile(r"ts|at|seq(uence)?|.*(time(stamp)?|date|updated|seen|modified)(at|ms)?")
_OTHER_TIME_NAMES = re.compile(r".*(up|run|life|idle)time.*|.*(created|installed|expir).*")
_NUMBER = re.compile(r"[+-]?[0-9]*[.,]?[0-9]+([eE][+-]?[0-9]+)?")


class NumberText(str):
    """A JSON number, kept as the text in which it was written."""


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text))


def _normalize(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def rank_as_id(name: str) -> int:
    """Ranks how strongly a field's name suggests an id. 0 means not at all."""
    name = _normalize(name)
    return max((n for n, names in enumerate(_ID_NAMES, 1) if re.fullmatch(names, name)), default=0)


def is_named_as_label(name: str) -> bool:
    words = re.findall(r"[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    return any(map(_LABEL_NAMES.fullmatch, words))


class Fields:
    """The fields that most records have in their top levels, each as a column of values."""

    def __init__(self, records: Sequence[dict[str, Any]]) -> None:
        self.records = records
        self.columns: dict[Pointer, list[Any]] = dict(islice(_to_columns(records, ()), _MAX_FIELDS))

    @cached_property
    def objects(self) -> list[Pointer]:
        return [at for at in self.columns if self._share_of_type(at, dict) > 0.5]

    @cached_property
    def scalars(self) -> list[Pointer]:
        """The text and number fields, shallowest first. None is secret, as some become labels."""
        return self._non_secret_fields(str | int)

    @cached_property
    def lists(self) -> list[Pointer]:
        return self._non_secret_fields(list)

    def _non_secret_fields(self, type_: Any) -> list[Pointer]:
        found = [
            at
            for at, values in self.columns.items()
            if self._share_of_type(at, type_) > 0.5
            and not any(map(is_secret_name, at))
            and not any(is_secret_text(str(value)) for value in values[:_SECRET_CHECKS] if value)
        ]
        return sorted(found, key=len)

    def texts(self, at: Pointer) -> list[str | None]:
        return [str(one) if isinstance(one, str | int) else None for one in self.columns[at]]

    def values(self, at: Pointer) -> set[str]:
        """Returns a field's distinct values. A list counts as its elements."""
        lists = (one if isinstance(one, list) else [one] for one in self.columns[at])
        return {str(one) for each in lists for one in each if isinstance(one, str | int)}

    def count_distinct(self, parts: Sequence[Pointer]) -> int:
        return len(set(zip(*map(self.texts, parts), strict=True)))

    def are_distinct(self, parts: Sequence[Pointer]) -> bool:
        """Whether the fields form a unique key. A record with none is a reject, and is skipped."""
        rows = [row for row in zip(*map(self.texts, parts), strict=True) if any(row)]
        return len(set(rows)) == len(rows)

    def _share_of_type(self, at: Pointer, type_: Any) -> float:
        return sum(isinstance(value, type_) for value in self.columns[at]) / len(self.records)


def _to_columns(objects: Sequence[Any], parent: Pointer) -> Iterator[tuple[Pointer, list[Any]]]:
    key_counts = Counter(key for one in objects if isinstance(one, dict) for key in one)
    found = [
        ((*parent, key), [one.get(key) if isinstance(one, dict) else None for one in objects])
        for key, count in islice(key_counts.items(), _MAX_FIELDS)
        if 2 * count > len(objects)
    ]
    yield from found
    for pointer, values in found if len(parent) + 1 < _MAX_DEPTH else ():
        yield from _to_columns(values, pointer)


def find_sides(fields: Fields) -> tuple[Pointer | None, Pointer | None]:
    """Returns the object that is named like a target, and the one named like an observed state."""

    def named(words: str) -> Pointer | None:
        pattern = rf"(the)?({words})(state|config|configuration|properties|json|doc|document)?"
        fitting = (at for at in fields.objects if re.fullmatch(pattern, _normalize(at[-1])))
        return min(fitting, key=len, default=None)

    return named(f"{TARGET_WORDS}|want"), named(f"{OBSERVED_WORDS}|have|got|live")


class RecordKey(NamedTuple):
    parts: list[Pointer]
    latest_by: Pointer | None = None
    repeats: int = 0
    """How many records repeat an earlier record's id, with no time to order them."""


def find_id(fields: Fields, excluded: Sequence[Pointer] = ()) -> RecordKey | None:
    """Returns a unique field that is named like an id, or else the fewest fields that form a key.

    Fields below the pointers in `excluded`, such as the two sides, are not considered.
    """
    scalars = [at for at in fields.scalars if not any(at[: len(top)] == top for top in excluded)]
    usable = [at for at in scalars if _may_be_an_id(fields.columns[at])]
    named = sorted(filter(_rank, usable), key=lambda at: (-_rank(at), len(at)))
    unique = next((at for at in named if fields.are_distinct([at])), None)
    if named and named[0] != unique and _rank(named[0]) >= _min_rank_with_repeats(unique):
        found = _complete_key(fields, named[0], scalars)
        if found and (found.latest_by or not unique):
            return found
    if unique:
        return RecordKey([unique])
    # A table's first column is its key, whatever the language of its name.
    first = next(iter(fields.columns), None)
    return RecordKey([first]) if first in usable and fields.are_distinct([first]) else None


def _rank(at: Pointer) -> int:
    """Ranks a field as an id, by its last two keys too: `/host/name` is as good as `/hostname`."""
    whole = rank_as_id("".join(at[-2:]))
    return max(rank_as_id(at[-1]), whole if whole >= _HOST_RANK else 0)


def _min_rank_with_repeats(unique: Pointer | None) -> float:
    """Returns the rank that a field with repeats needs, to be preferred to the `unique` field.

    A table of readings has an `id` for each row, and names its device in another field. But a
    `host` beside an `id` may be a host that runs many devices. `_id` is a database's own row id.
    """
    ranks = {"_id": _HOST_RANK, "id": _DEVICE_RANK, "uuid": _DEVICE_RANK}
    return _ROW_ID_RANK if unique is None else ranks.get(unique[-1].lower(), math.inf)


def _may_be_an_id(values: Sequence[Any]) -> bool:
    fitting = [
        value
        for value in values
        if type(value) in (str, int) or (type(value) is NumberText and value.lstrip("-").isdigit())
    ]
    return len(fitting) >= NEARLY_ALL * len(values) and not _is_a_time(fitting[0])


def _is_a_time(value: object) -> bool:
    return isinstance(value, str) and seconds_since_1970(value) is not None


def _complete_key(fields: Fields, at: Pointer, scalars: Sequence[Pointer]) -> RecordKey | None:
    """Makes a key of an id field that repeats, by adding a second field or a time."""
    others = [other for other in find_labels(fields) if other in scalars and other != at]
    record_types = [
        other
        for other in others
        if fields.count_distinct([at, other]) > 1.5 * fields.count_distinct([at])
        and (rank_as_id(other[-1]) or other[-1] == "query" or _determines_keys(fields, other))
    ]
    parts = [at, *record_types[:1]]
    if fields.are_distinct(parts):
        return RecordKey(parts)
    if time := find_ordering_time(fields, parts):
        return RecordKey(parts, time)
    repeats = len(fields.records) - fields.count_distinct(parts)
    if repeats <= max(1, (1 - NEARLY_ALL) * len(fields.records)):
        return RecordKey(parts, repeats=repeats)
    second = next((other for other in others if fields.are_distinct([at, other])), None)
    return RecordKey([at, second]) if second else None


def find_ordering_time(fields: Fields, ids: Sequence[Pointer]) -> Pointer | None:
    return next((time for time in find_times(fields) if fields.are_distinct([*ids, time])), None)


def _determines_keys(fields: Fields, at: Pointer) -> bool:
    """Whether a field's value decides which keys a record has, as the name of a query does."""
    shapes = defaultdict(set)
    for record, value in zip(fields.records, fields.texts(at), strict=True):
        inner = (key for one in record.values() if isinstance(one, dict) for key in one)
        shapes[value].add(frozenset([*record, *inner]))
    return sum(map(len, shapes.values())) == len(set[frozenset[str]]().union(*shapes.values()))


def find_times(fields: Fields) -> list[Pointer]:
    """Returns the fields that may say when a record was taken, the likeliest first."""

    def is_named(at: Pointer) -> bool:
        return bool(_TIME_NAMES.fullmatch(_normalize(at[-1])))

    def holds_times(at: Pointer) -> bool:
        some = list(islice(filter(None, fields.texts(at)), _TIME_CHECKS))
        return all(map(_is_a_time, some)) or (is_named(at) and all(map(is_number, some)))

    found = (at for at in fields.scalars if not _OTHER_TIME_NAMES.fullmatch(_normalize(at[-1])))
    return sorted(filter(holds_times, found), key=lambda at: not is_named(at))


def find_labels(fields: Fields) -> list[Pointer]:
    """Returns the fields with a few short texts that many records share, label-like names first."""

    def is_a_label(at: Pointer) -> bool:
        values = [value for value in fields.columns[at] if value is not None]
        distinct = set(values) if all(type(value) is str for value in values) else set()
        is_shared = len(distinct) <= max(len(values) // 2, 2 * is_named_as_label(at[-1]))
        return (
            len(distinct) > 1
            and is_shared
            and not any(len(text) > _MAX_LABEL_LENGTH or is_secret_text(text) for text in distinct)
            and not _is_a_time(values[0])
            and (is_named_as_label(at[-1]) or not all(map(is_number, distinct)))
        )

    return sorted(filter(is_a_label, fields.scalars), key=lambda at: not is_named_as_label(at[-1]))
