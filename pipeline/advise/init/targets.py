"""A job file as it is put together: its keys, each with the reason for it.

Chooses the field by which to group peers.

A grouping scores a point for each value that gets a target under it, and loses ten for each that
deviates. On an inventory of 900 servers, points alone picked a disk's model, with 2,608 wrong
values. With the ten off it picked the cluster, with 259. A device left with no peers costs ten too.

Finds how an export meets the targets that `init` was given: as a feed, or as layers.
"""

import re
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from posixpath import split, splitext
from typing import Any, NamedTuple

import polars as pl

from pipeline.advise.init.fields import NEARLY_ALL, Fields, find_id, is_named_as_label, label_fields
from pipeline.advise.init.sample import Sample
from pipeline.support.formatting import some_of, visible, yaml_scalar
from pipeline.support.storage import Location, redact
from pipeline.syntax.pointers import Pointer, escape, show
from pipeline.syntax.values import MAX_DEPTH
from pipeline.targets.settings import FEWEST_PEERS, agreement_of

_WORD = re.compile(r"(?!(?i:true|false|null|yes|no|on|off)$)[A-Za-z][\w./-]*", re.ASCII)


@dataclass
class JobText:
    keys: dict[str, object] = field(default_factory=dict)
    _paragraphs: list[str] = field(default_factory=list)

    def choose(self, why: str, **keys: object) -> None:
        self.keys |= keys
        self._add(why, [line for key, value in keys.items() for line in _lines(key, value)])

    def offer(self, why: str, **keys: object) -> None:
        """Gives the keys as a comment, for the user to take or leave."""
        self._add(why, [f"# {line}" for key, value in keys.items() for line in _lines(key, value)])

    def undecided(self, what: str, **keys: object) -> None:
        self.offer(f"Could not decide {what}", **keys)

    def _add(self, why: str, lines: list[str]) -> None:
        comment = textwrap.wrap(visible(why), 98, break_long_words=False, break_on_hyphens=False)
        self._paragraphs.append("\n".join([*(f"# {line}" for line in comment), *lines]))

    def __str__(self) -> str:
        return "\n\n".join(self._paragraphs)


def _lines(key: str, value: object) -> list[str]:
    if isinstance(value, Mapping):
        return [f"{key}:", *(f"  {_scalar(name)}: {_scalar(one)}" for name, one in value.items())]
    if isinstance(value, list) and len(value) > 1:
        return [f"{key}:", *(f"  - {_scalar(one)}" for one in value)]
    return [f"{key}: {_scalar(value[0] if isinstance(value, list) else value)}"]


def _scalar(value: object) -> str:
    return value if isinstance(value, str) and _WORD.fullmatch(value) else yaml_scalar(value)


_COST_OF_A_DEVIATION = 10
_MOST_LEAVES = 300_000


class Score(NamedTuple):
    targeted: int
    deviating: int

    @property
    def points(self) -> int:
        return self.targeted - _COST_OF_A_DEVIATION * self.deviating


class Grouping(NamedTuple):
    field: str | None
    """None makes the whole fleet one group."""
    score: Score
    as_one_group: Score


def best_grouping(
    documents: Sequence[Any], fields: Mapping[str, tuple[str, Sequence[str | None]]]
) -> Grouping:
    """`fields` has each one's path in the documents, and its value for each. Of equals, the first.

    A field always agrees within its own groups, so its path counts for neither side.
    """
    step = 1 + sum(1 for _ in leaves(documents[0])) * len(documents) // _MOST_LEAVES
    rows = [(n, *leaf) for n in range(0, len(documents), step) for leaf in leaves(documents[n])]
    table = pl.DataFrame(
        rows, {"device": pl.UInt32, "path": pl.Categorical, "value": pl.Categorical}, orient="row"
    )
    devices = len(range(0, len(documents), step))
    whole = best_paths = _by_path(table, [""] * len(documents))
    best, most = Grouping(None, _total(whole), _total(whole)), 0
    for name, (path, values) in fields.items():
        paths, is_own = _by_path(table, values), pl.col("path") == path
        # A device that is left with no peers takes its deviations out of both sides.
        grouped = set(paths["group"].unique())
        as_one = _by_path(table, ["" if value in grouped else None for value in values])
        score, before = _total(paths.filter(~is_own)), _total(as_one.filter(~is_own))
        without_peers = devices - paths.unique("group")["size"].sum()
        gain = score.points - before.points - _COST_OF_A_DEVIATION * int(without_peers)
        # Groups by a setting would hide its drift. So a field that is not named like a label has
        # to gain much, and must not be one on which the best groups so far agree.
        if not is_named_as_label(name.rpartition("/")[2]):
            is_a_setting = best.field and 2 * _total(best_paths.filter(is_own)).targeted > devices
            gain = 0 if is_a_setting or 2 * (gain - most) < devices else gain
        if gain > most and score.targeted:
            best = Grouping(name, score, before)
            best_paths, most = paths, gain
    return best


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict | list) and value and path.count("/") < MAX_DEPTH:
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(child, f"{path}/{escape(str(key))}")
    else:
        yield path, "" if isinstance(value, dict | list) else f"{type(value).__name__} {value}"


def _by_path(table: pl.DataFrame, groups: Sequence[str | None]) -> pl.DataFrame:
    """Votes as a run does. Returns how many values of each path get a target, and how many fail."""
    share, size = float(agreement_of(None)), pl.col("size")
    holders, agreeing = pl.col("holders"), pl.col("agreeing")
    votes = table.with_columns(group=pl.Series(groups, dtype=pl.Categorical)[table["device"]])
    sizes = votes.drop_nulls("group").group_by("group").agg(size=pl.col("device").n_unique())
    paths = (
        votes.group_by("group", "path", "value")
        .len()
        .group_by("group", "path")
        .agg(holders=pl.sum("len"), agreeing=pl.max("len"))
        .join(sizes.filter(size >= FEWEST_PEERS), "group")
    )
    is_agreed = agreeing >= share * size
    deviating = (
        pl.when(is_agreed)
        .then(size - agreeing)
        .when(holders >= share * size)
        .then(size - holders)
        .when(size - holders >= share * size)
        .then(holders)
    )
    return paths.select(
        "group", "size", "path", targeted=pl.when(is_agreed).then(size), deviating=deviating
    )


def _total(paths: pl.DataFrame) -> Score:
    return Score(int(paths["targeted"].sum()), int(paths["deviating"].sum()))


_FOR_ALL = {"base", "all", "common", "default", "defaults"}
_OF_ANSIBLE = re.compile(r"((?:.*/)?(?:group|host)_vars)/([^/]+)")
"""Below these, a folder counts as a file does."""
_LOOKED_AT = 50


class Meeting:
    def __init__(
        self, export: Sample, fields: Fields, id_parts: Sequence[Pointer], targets: Sample
    ) -> None:
        self._fields, self._id_parts = fields, list(id_parts)
        self._targets, self._theirs = targets, Fields(targets.records)
        self._are_whole = export.is_whole and targets.is_whole
        self._their_id = found.parts if (found := find_id(self._theirs)) else None
        if id_parts:
            rows = zip(*map(fields.texts, id_parts), strict=True)
            self._ids = {"/".join(part or "" for part in parts) for parts in rows}
        else:
            stems = (file.doc_id or splitext(file.name)[0] for file in export.sources)
            self._ids = set(export.keys or stems)

    def write(self, text: JobText, define_label: Callable[[Pointer], str]) -> None:
        given, why = redact(self._targets.given), "What each device should be."
        unique = self._possible_ids()
        shared = {at: len(ids & self._ids) for at, ids in unique.items() if ids & self._ids}
        # Samples of two large feeds need not have an id in common.
        is_alike = self._their_id == self._id_parts or (() in unique and not self._id_parts)

        def id_at(at: Pointer) -> dict[str, str]:
            return {} if not at or [at] == self._id_parts else {"target_id_at": show(at)}

        if is_alike and (len(self._id_parts) > 1 or not self._are_whole):
            text.choose(why, target=given)
        elif shared:
            text.choose(why, target=given, **id_at(max(shared, key=shared.__getitem__)))
        elif layers := self._layers(text, define_label):
            text.choose("What they should be. Each file lies over those before.", layers=layers)
        elif golden := self._golden(unique):
            why = "Devices share their targets. Each names its own at target_key."
            text.choose(why, target=given, **id_at(golden[1]), target_key=show(golden[0]))
        else:
            text.choose(why, target=given)
            text.undecided(
                "which target is whose: no field has ids of the export"
                f"{_but_for_case(self._ids, set().union(*unique.values()))}. Point at their ids:",
                target_id_at="/FIELD",
            )
        self._documents(text)
        for at in label_fields(self._theirs) if "target_at" in text.keys else ():
            if len(at) == 1 and is_named_as_label(at[0]):
                define_label(at)

    def _possible_ids(self) -> dict[Pointer, set[str]]:
        """Returns the targets' values by field, the likeliest first. `()` is for keys and paths."""
        targets, theirs = self._targets, self._theirs
        if outside := set(targets.keys or filter(None, (one.doc_id for one in targets.sources))):
            return {(): outside}
        unique = (at for at in theirs.scalars if theirs.are_distinct([at]))
        return {
            at: theirs.values(at) for at in sorted(unique, key=lambda at: [at] != self._their_id)
        }

    def _golden(self, unique: dict[Pointer, set[str]]) -> tuple[Pointer, Pointer] | None:
        """Returns a field of the devices that names targets, and the targets' field of ids."""
        labels = {at: self._fields.values(at) for at in label_fields(self._fields)}
        for key, ids in unique.items():
            for at, values in labels.items():
                if len(ids) > 1 and len(values & ids) >= NEARLY_ALL * min(len(values), len(ids)):
                    return at, key
        return None

    def _layers(self, text: JobText, define_label: Callable[[Pointer], str]) -> list[str]:
        """A folder's files are for all devices, or are named by the id, or by a field."""
        targets, fields = self._targets, self._fields
        if not targets.has_a_record_a_file or targets.files[0].is_piped:
            return []
        if len(targets.records) == 1 and not Location.of(targets.given).is_dir():
            return [redact(targets.given)]
        folders: defaultdict[str, dict[str, str]] = defaultdict(dict)
        for file in targets.files:
            path = redact(file.location.shown)
            folder, name = found.groups() if (found := _OF_ANSIBLE.match(path)) else split(path)
            folders[folder][splitext(name)[0]] = splitext(path)[1] or ".yml"
        values = {at: fields.values(at) for at in (*fields.lists, *fields.scalars)}
        # The fewer values that a name has, the more general its layer is.
        layers: list[tuple[int, str]] = []
        unknown: list[str] = []
        for folder, stems in folders.items():
            extension, named = next(iter(stems.values())), stems.keys() - _FOR_ALL
            layers += [(0, f"{folder}/{stem}{stems[stem]}") for stem in stems.keys() & _FOR_ALL]
            by = max(values, key=lambda at: len(values[at] & named), default=())
            if named & self._ids:
                layers.append((len(self._ids), f"{folder}/{{id}}{extension}"))
            elif by and 2 * len(values[by] & named) > len(named):
                layers.append((len(values[by]), f"{folder}/{{{define_label(by)}}}{extension}"))
            elif named:
                unknown.append(folder)
        if layers and unknown:
            text.undecided(f"which devices the files in {some_of(unknown)} are for.")
        return [layer for _, layer in sorted(layers)]

    def _documents(self, text: JobText) -> None:
        """The two documents are the objects that have most paths in common."""
        wanted, found = _paths(self._theirs), _paths(self._fields)
        # A layer is the bare document.
        pairs = [
            (one, other) for one in ([()] if "layers" in text.keys else wanted) for other in found
        ]
        target, observed = max(pairs, key=lambda pair: len(wanted[pair[0]] & found[pair[1]]))
        sides = {"target_at": show(target), "observed_at": show(observed)}
        if not wanted[target] & found[observed]:
            alike = _but_for_case(wanted[()], found[()])
            text.undecided(f"where the documents are: the two sides have no path in common{alike}.")
        elif target or observed:
            keys = {key: pointer for key, pointer in sides.items() if pointer}
            text.choose("The part of a record that is compared.", **keys)


def _but_for_case(ours: set[str], theirs: set[str]) -> str:
    alike = set(map(str.casefold, ours)) & set(map(str.casefold, theirs))
    return ", except in another letter case, which counts" if alike else ""


def _paths(fields: Fields) -> dict[Pointer, set[str]]:
    """Returns the paths in the first records, and in each of their objects."""
    columns = {(): fields.records} | {at: fields.columns[at] for at in fields.objects[:_LOOKED_AT]}
    return {
        at: {path for value in values[:_LOOKED_AT] for path, _ in leaves(value)}
        for at, values in columns.items()
    }
