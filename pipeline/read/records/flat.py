"""Handles flat names: finds CSV columns in any letter case, masks them, and applies `--nest`."""

import difflib
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.read.layout import Feed, Layout, id_parts
from pipeline.read.records.raw import Entries, Members
from pipeline.report.tables import MASK
from pipeline.support.errors import RecordError
from pipeline.support.formatting import format_list
from pipeline.syntax import pointers
from pipeline.syntax.json_text import encode
from pipeline.syntax.pointers import Pointer

_POINTER_OPTIONS = ("target_id_at", "target_at", "observed_at", "target_key", "latest_by")
_PAIR_DEFAULTS = {"target_at": "/target", "observed_at": "/observed"}


class CsvColumns(NamedTuple):
    """The columns of a CSV file, which a pointer finds in any letter case.

    >>> columns = CsvColumns(["Serial", "Reported.Amps"], decimal_marks=".")
    >>> given = Layout(id_at="/serial", observed_at="/reported", nest=".")
    >>> layout = columns.match_case(given, "observed")
    >>> layout.id_at, layout.observed_at
    ('/Serial', '/Reported')
    """

    names: list[str]
    decimal_marks: str

    def match_case(self, layout: Layout, feed: Feed) -> Layout:
        """Returns the layout with its pointers, the default ones too, as these names spell them."""

        def match(pointer: str) -> str:
            return pointers.to_text(self._match_pointer(pointers.parse(pointer), layout.nest))

        is_plain = not (layout.preset or layout.id_from_path)
        defaults = _PAIR_DEFAULTS if feed == "pairs" and not layout.preset else {}
        given = {name: at for name in _POINTER_OPTIONS if (at := getattr(layout, name)) is not None}
        changes: dict[str, Any] = {name: match(at) for name, at in (defaults | given).items()}
        return replace(
            layout,
            id_at=list(map(match, id_parts(layout) or ["/doc_id"] * is_plain)),
            labels={name: match(pointer) for name, pointer in layout.labels.items()},
            **changes,
        )

    def has_cells_at(self, pointer: Pointer, nest: str | None) -> bool:
        """Whether an object of several columns lies there, and not one cell with JSON in it."""
        return any(path[: len(pointer)] == pointer != path for path in self._paths(nest))

    def _match_pointer(self, pointer: Pointer, nest: str | None) -> Pointer:
        found: Pointer = ()
        for depth, key in enumerate(pointer):
            below = (path for path in self._paths(nest) if path[:depth] == found != path)
            found += (match_name(key, {path[depth] for path in below}),)
        return found

    def _paths(self, nest: str | None) -> list[Pointer]:
        return [tuple(name.split(nest)) if nest else (name,) for name in self.names]


def match_name(name: str, names: Collection[str]) -> str:
    """Returns the one of `names` that differs from it in case alone, or else the name itself."""
    alike = [other for other in names if other.casefold() == name.casefold()]
    return alike[0] if len(alike) == 1 else name


def columns_of(parts: Iterable[Pointer], nest: str | None) -> frozenset[str]:
    """Returns the names of the columns into which these pointers may lead."""
    return frozenset(
        name for part in parts if part for name in (part[0], nest.join(part) if nest else part[0])
    )


TARGET_WORDS = "target|desired|expected|golden|intended|wanted|spec"
OBSERVED_WORDS = "observed|reported|actual|measured|current"

_USUAL_WORDS = re.compile(
    f"({TARGET_WORDS}|{OBSERVED_WORDS}|config|state|properties|shadow|json"
    "|doc|device|thing|asset|host|serial|uuid|id|name|number)+"
)
_WORD = re.compile(r"[^\W_]+")
_MIN_SIMILARITY = 0.8


@lru_cache(maxsize=4096)
def mask_unless_a_name(text: str, given: str) -> str:
    """Masks a cell of a CSV file's first row for a message, unless the cell is surely a name.

    A file with no header has values there, and so perhaps secrets. A cell is surely a name if each
    of its words is usual in names, or is nearly a word that the user has `given`.

    >>> [mask_unless_a_name(text, "/site") for text in ("deviceId", "/Sites", "site1", "id.x7")]
    ['deviceId', '/Sites', '***', '***']
    """
    words, known = _WORD.findall(text.lower()), _WORD.findall(given.lower())
    are_names = (
        _USUAL_WORDS.fullmatch(word)
        or word in known
        or (word.isalpha() and difflib.get_close_matches(word, known, cutoff=_MIN_SIMILARITY))
        for word in words
    )
    return text if words and all(are_names) else MASK


def explain_masked_names(names: Iterable[str]) -> str:
    why = " (a CSV file's first row is not quoted unless it names the id column; is it a header?)"
    return why if MASK in names else ""


def list_some_names(names: Iterable[str]) -> str:
    distinct = dict.fromkeys(names)
    return format_list(distinct) + explain_masked_names(distinct)


NameTree = dict[str, "NameTree | str"]
"""Each leaf is the flat name whose value belongs there."""

_MAX_NAME_PARTS = 32
"""Arrow cannot store structs much deeper."""


def nest_names(
    names: Iterable[str], separator: str, show: Callable[[str], str] = lambda name: repr(name[:200])
) -> NameTree:
    """Splits flat names into a tree. If two clash, the `RecordError` has them as `show` gives them.

    >>> nest_names(["id", "desired.pump.bar", "desired.fw"], ".")
    {'id': 'id', 'desired': {'pump': {'bar': 'desired.pump.bar'}, 'fw': 'desired.fw'}}
    """
    root: NameTree = {}
    for name in names:
        *above, last = name.split(separator, _MAX_NAME_PARTS)
        if len(above) == _MAX_NAME_PARTS:
            raise RecordError(
                "too_large", f"--nest splits a name into over {_MAX_NAME_PARTS} parts"
            )
        branch: NameTree | str = root
        for part in above:
            branch = branch.setdefault(part, {}) if isinstance(branch, dict) else branch
        other = branch.setdefault(last, name) if isinstance(branch, dict) else branch
        if other != name:
            while isinstance(other, dict):
                other = next(iter(other.values()))
            cause = "under --nest, one name would be both a value and an object"
            raise RecordError("invalid_record", cause, f"{show(other)} and {show(name)}")
    return root


def nest_entries(entries: Entries, separator: str) -> tuple[Entries, dict[int, RecordError]]:
    """Nests records, and returns clashes by number. Those records stay flat, with id and labels."""
    nested, clashes = [], {}
    for number, entry in entries:
        if isinstance(entry, dict) and any(separator in name for name in entry):
            try:
                entry = _nest_members(entry, separator)
            except RecordError as error:
                clashes[number] = RecordError(error.reason, error.cause)
        nested.append((number, entry))
    return nested, clashes


def _nest_members(members: Members, separator: str) -> Members:
    def build(branch: NameTree | str) -> object:
        if isinstance(branch, str):
            return members[branch]
        return {key: build(child) for key, child in branch.items()}

    return {
        key: members[branch] if isinstance(branch, str) else encode(build(branch))
        for key, branch in nest_names(members, separator).items()
    }


def nest_columns(columns: Mapping[str, pa.Array], separator: str) -> dict[str, pa.Array]:
    """Nests columns into structs. A struct is null in the rows that have none of its members."""

    def build(branch: NameTree | str) -> pa.Array:
        if isinstance(branch, str):
            return columns[branch]
        fields = list(map(build, branch.values()))
        is_empty = reduce(pc.and_, (field.is_null() for field in fields))
        return pa.StructArray.from_arrays(fields, list(branch), mask=is_empty)

    return {key: build(branch) for key, branch in nest_names(columns, separator).items()}
