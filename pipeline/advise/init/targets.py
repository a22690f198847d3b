"""Drafts where a job's targets come from: a second feed, layers, or groups of peers.

Each choice goes into a `JobText`, with its reason.
"""

import re
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from posixpath import split, splitext
from typing import Any, NamedTuple

import polars as pl

from pipeline.advise.init.fields import NEARLY_ALL, Fields, find_id, find_labels, is_named_as_label
from pipeline.advise.init.sample import Sample
from pipeline.support.formatting import escape_controls, format_list, yaml_scalar
from pipeline.support.storage import Location, redact
from pipeline.syntax.pointers import Pointer, escape, to_text
from pipeline.syntax.values import MAX_DEPTH
from pipeline.targets.settings import MIN_PEERS, parse_agreement

_PLAIN_WORD = re.compile(r"(?!(?i:true|false|null|yes|no|on|off)$)[A-Za-z][\w./-]*", re.ASCII)
_DEVIATION_PENALTY = 10
"""A grouping of peers scores a point for each value that gets a target, and loses this many for
each value that deviates and each device left with no peers. On an inventory of 900 servers, points
alone picked a disk's model, with 2,608 wrong values. The penalty picked the cluster, with 259."""
_MAX_LEAVES = 300_000
_BASE_LAYER_NAMES = {"base", "all", "common", "default", "defaults"}
_ANSIBLE_VARS = re.compile(r"((?:.*/)?(?:group|host)_vars)/([^/]+)")
"""In `group_vars` and `host_vars`, a folder counts as a file does."""
_MAX_INSPECTED = 50  # Records, and objects in them, whose paths are matched with the other side's.


@dataclass
class JobText:
    """The text of a job file as it is drafted: its keys, each with its reason as a comment."""

    keys: dict[str, object] = field(default_factory=dict)
    _paragraphs: list[str] = field(default_factory=list)

    def choose(self, why: str, **keys: object) -> None:
        self.keys |= keys
        self._add(why, _yaml_lines(keys))

    def offer(self, why: str, **keys: object) -> None:
        """Writes the keys commented out, for the user to take or leave."""
        self._add(why, [f"# {line}" for line in _yaml_lines(keys)])

    def undecided(self, what: str, **keys: object) -> None:
        self.offer(f"Could not decide {what}", **keys)

    def _add(self, why: str, lines: Iterable[str]) -> None:
        comment = textwrap.wrap(
            escape_controls(why), 98, break_long_words=False, break_on_hyphens=False
        )
        self._paragraphs.append("\n".join([*(f"# {line}" for line in comment), *lines]))

    def __str__(self) -> str:
        return "\n\n".join(self._paragraphs)


def _yaml_lines(keys: Mapping[str, object]) -> Iterator[str]:
    for key, value in keys.items():
        if isinstance(value, Mapping):
            yield f"{key}:"
            yield from (f"  {_yaml_value(name)}: {_yaml_value(one)}" for name, one in value.items())
        elif isinstance(value, list) and len(value) > 1:
            yield from (f"{key}:", *(f"  - {_yaml_value(one)}" for one in value))
        else:
            yield f"{key}: {_yaml_value(value[0] if isinstance(value, list) else value)}"


def _yaml_value(value: object) -> str:
    return value if isinstance(value, str) and _PLAIN_WORD.fullmatch(value) else yaml_scalar(value)


class _GroupingScore(NamedTuple):
    targeted: int
    deviating: int

    @property
    def points(self) -> int:
        return self.targeted - _DEVIATION_PENALTY * self.deviating


class Grouping(NamedTuple):
    field: str | None  # None makes the whole fleet one group.
    score: _GroupingScore
    as_one_group: _GroupingScore


def choose_grouping(
    documents: Sequence[Any], fields: Mapping[str, tuple[str, Sequence[str | None]]]
) -> Grouping:
    """Chooses the field by which to group peers. Of equally good fields, the first wins.

    `fields` maps a name to the field's path in the documents, and its value for each document.
    A field always agrees within its own groups, so its own path is left out of the scores.
    """
    step = 1 + sum(1 for _ in flatten(documents[0])) * len(documents) // _MAX_LEAVES
    rows = [(n, *leaf) for n in range(0, len(documents), step) for leaf in flatten(documents[n])]
    table = pl.DataFrame(
        rows, {"device": pl.UInt32, "path": pl.Categorical, "value": pl.Categorical}, orient="row"
    )
    devices = len(range(0, len(documents), step))
    ungrouped = best_paths = _vote(table, [""] * len(documents))
    best, best_gain = Grouping(None, _score(ungrouped), _score(ungrouped)), 0
    for name, (path, values) in fields.items():
        paths, is_own = _vote(table, values), pl.col("path") == path
        # A device that is left with no peers is taken out of both scores.
        grouped = set(paths["group"].unique())
        as_one = _vote(table, ["" if value in grouped else None for value in values])
        score, before = _score(paths.filter(~is_own)), _score(as_one.filter(~is_own))
        without_peers = devices - paths.unique("group")["size"].sum()
        gain = score.points - before.points - _DEVIATION_PENALTY * int(without_peers)
        # Grouping by a setting would hide its drift. So a field that is not named like a label has
        # to gain much, and must not be a field on which the best groups so far agree.
        if not is_named_as_label(name.rpartition("/")[2]):
            is_a_setting = best.field and 2 * _score(best_paths.filter(is_own)).targeted > devices
            gain = 0 if is_a_setting or 2 * (gain - best_gain) < devices else gain
        if gain > best_gain and score.targeted:
            best = Grouping(name, score, before)
            best_paths, best_gain = paths, gain
    return best


def flatten(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict | list) and value and path.count("/") < MAX_DEPTH:
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield from flatten(child, f"{path}/{escape(str(key))}")
    else:
        yield path, "" if isinstance(value, dict | list) else f"{type(value).__name__} {value}"


def _vote(table: pl.DataFrame, groups: Sequence[str | None]) -> pl.DataFrame:
    """Votes as a run does. Counts, by group and path, the values with a target and deviating."""
    share, size = float(parse_agreement(None)), pl.col("size")
    holders, agreeing = pl.col("holders"), pl.col("agreeing")
    votes = table.with_columns(group=pl.Series(groups, dtype=pl.Categorical)[table["device"]])
    sizes = votes.drop_nulls("group").group_by("group").agg(size=pl.col("device").n_unique())
    paths = (
        votes.group_by("group", "path", "value")
        .len()
        .group_by("group", "path")
        .agg(holders=pl.sum("len"), agreeing=pl.max("len"))
        .join(sizes.filter(size >= MIN_PEERS), "group")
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


def _score(paths: pl.DataFrame) -> _GroupingScore:
    return _GroupingScore(int(paths["targeted"].sum()), int(paths["deviating"].sum()))


class TargetMatcher:
    """Finds how the devices of an export get the targets that `init` was given."""

    def __init__(
        self, export: Sample, fields: Fields, id_parts: Sequence[Pointer], targets: Sample
    ) -> None:
        self._fields, self._id_parts = fields, list(id_parts)
        self._targets, self._target_fields = targets, Fields(targets.records)
        self._are_complete = export.is_complete and targets.is_complete
        self._target_id = found.parts if (found := find_id(self._target_fields)) else None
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
        same_id = self._target_id == self._id_parts or (() in unique and not self._id_parts)

        def id_at(at: Pointer) -> dict[str, str]:
            return {} if not at or [at] == self._id_parts else {"target_id_at": to_text(at)}

        if same_id and (len(self._id_parts) > 1 or not self._are_complete):
            text.choose(why, target=given)
        elif shared:
            text.choose(why, target=given, **id_at(max(shared, key=shared.__getitem__)))
        elif layers := self._find_layers(text, define_label):
            text.choose("What they should be. Each file lies over those before.", layers=layers)
        elif keys := self._find_target_key(unique):
            why = "Devices share their targets. Each names its own at target_key."
            text.choose(why, target=given, **id_at(keys[1]), target_key=to_text(keys[0]))
        else:
            text.choose(why, target=given)
            text.undecided(
                "which target is whose: no field has ids of the export"
                f"{_case_hint(self._ids, set().union(*unique.values()))}. Point at their ids:",
                target_id_at="/FIELD",
            )
        self._choose_documents(text)
        for at in find_labels(self._target_fields) if "target_at" in text.keys else ():
            if len(at) == 1 and is_named_as_label(at[0]):
                define_label(at)

    def _possible_ids(self) -> dict[Pointer, set[str]]:
        """Maps the targets' unique fields, best first, to their values. `()` is keys or paths."""
        targets, fields = self._targets, self._target_fields
        if ids := set(targets.keys or filter(None, (one.doc_id for one in targets.sources))):
            return {(): ids}
        unique = (at for at in fields.scalars if fields.are_distinct([at]))
        return {
            at: fields.values(at) for at in sorted(unique, key=lambda at: [at] != self._target_id)
        }

    def _find_target_key(self, unique: dict[Pointer, set[str]]) -> tuple[Pointer, Pointer] | None:
        """Returns a device field that names shared targets, and the targets' field it refers to."""
        labels = {at: self._fields.values(at) for at in find_labels(self._fields)}
        for key, ids in unique.items():
            for at, values in labels.items():
                if len(ids) > 1 and len(values & ids) >= NEARLY_ALL * min(len(values), len(ids)):
                    return at, key
        return None

    def _find_layers(self, text: JobText, define_label: Callable[[Pointer], str]) -> list[str]:
        """Returns a template for each folder whose files are for all devices, an id or a label."""
        targets, fields = self._targets, self._fields
        if not targets.has_one_record_per_file or targets.files[0].is_piped:
            return []
        if len(targets.records) == 1 and not Location.of(targets.given).is_dir():
            return [redact(targets.given)]
        folders: defaultdict[str, dict[str, str]] = defaultdict(dict)
        for file in targets.files:
            path = redact(file.location.shown)
            folder, name = found.groups() if (found := _ANSIBLE_VARS.match(path)) else split(path)
            folders[folder][splitext(name)[0]] = splitext(path)[1] or ".yml"
        values = {at: fields.values(at) for at in (*fields.lists, *fields.scalars)}
        # Layers go from general to specific: by the number of values that their placeholder has.
        layers: list[tuple[int, str]] = []
        unknown: list[str] = []
        for folder, stems in folders.items():
            extension, names = next(iter(stems.values())), stems.keys() - _BASE_LAYER_NAMES
            layers += [
                (0, f"{folder}/{stem}{stems[stem]}") for stem in stems.keys() & _BASE_LAYER_NAMES
            ]
            best = max(values, key=lambda at: len(values[at] & names), default=())
            if names & self._ids:
                layers.append((len(self._ids), f"{folder}/{{id}}{extension}"))
            elif best and 2 * len(values[best] & names) > len(names):
                layers.append((len(values[best]), f"{folder}/{{{define_label(best)}}}{extension}"))
            elif names:
                unknown.append(folder)
        if layers and unknown:
            text.undecided(f"which devices the files in {format_list(unknown)} are for.")
        return [layer for _, layer in sorted(layers)]

    def _choose_documents(self, text: JobText) -> None:
        """Points at the two documents: the objects of each side that have most paths in common."""
        wanted, found = _leaf_paths(self._target_fields), _leaf_paths(self._fields)
        # A layer's file is the document itself.
        pairs = [
            (one, other) for one in ([()] if "layers" in text.keys else wanted) for other in found
        ]
        target, observed = max(pairs, key=lambda pair: len(wanted[pair[0]] & found[pair[1]]))
        sides = {"target_at": to_text(target), "observed_at": to_text(observed)}
        if not wanted[target] & found[observed]:
            alike = _case_hint(wanted[()], found[()])
            text.undecided(f"where the documents are: the two sides have no path in common{alike}.")
        elif target or observed:
            keys = {key: pointer for key, pointer in sides.items() if pointer}
            text.choose("The part of a record that is compared.", **keys)


def _case_hint(ours: set[str], theirs: set[str]) -> str:
    alike = set(map(str.casefold, ours)) & set(map(str.casefold, theirs))
    return ", except in another letter case, which counts" if alike else ""


def _leaf_paths(fields: Fields) -> dict[Pointer, set[str]]:
    """Returns the leaf paths of the first records, under `()`, and those of each object in them."""
    columns = {(): fields.records} | {
        at: fields.columns[at] for at in fields.objects[:_MAX_INSPECTED]
    }
    return {
        at: {path for value in values[:_MAX_INSPECTED] for path, _ in flatten(value)}
        for at, values in columns.items()
    }
