"""Drafts a job file from a sample of an export, with a comment on each choice."""

import re
import tempfile
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from pipeline.advise.init.fields import (
    Fields,
    Identity,
    find_id,
    find_sides,
    is_named_as_label,
    label_fields,
    time_that_tells_apart,
    times,
)
from pipeline.advise.init.sample import Sample, take_sample
from pipeline.advise.init.targets import JobText, Meeting, best_grouping, leaves
from pipeline.read.layout import PresetName
from pipeline.read.records.flat import Tree, tree_of
from pipeline.read.records.presets import PRESETS
from pipeline.rules.options import RECORD_FIELDS
from pipeline.support.errors import RecordError
from pipeline.support.formatting import counted, some_of
from pipeline.support.storage import Location, redact, s3_errors
from pipeline.syntax.pointers import Pointer, show
from pipeline.targets.settings import FEWEST_PEERS

_REPORT = "report"
_DATE = re.compile("[0-9]{4}-[0-9]{2}-[0-9]{2}")
_SEPARATORS = (".", "__", "/", "_")
_MOST_LABELS, _MOST_GROUPINGS = 6, 30
_BOTH_SIDES = "each record has what a device should be, and what it is"
_FORMATS = {"parquet": "Parquet", "stream": "a Delta table"}
_PLATFORMS = {
    "aws-shadow": "shadows from AWS IoT",
    "azure-twin": "device twins from Azure IoT Hub",
    "ditto": "things from Eclipse Ditto",
}
_DETAILS = ("tags", "attributes", "thingTypeName")
"""Where the platforms keep what an owner says of a device."""


def draft_job(export: str, targets: str | None = None) -> str:
    with tempfile.TemporaryDirectory(prefix="twindiff-") as scratch, s3_errors():
        places = Location.of(_REPORT), Location.of(scratch)
        sample = take_sample(export, *places)
        if _are_nights(sample):
            sample = take_sample(max(file.location.shown for file in sample.files), *places)
        return str(_Draft(sample, None if targets is None else take_sample(targets, *places)).job())


def _are_nights(sample: Sample) -> bool:
    """Whether the files are named by their dates, and nothing else orders a device's records."""
    names = {_DATE.sub("", file.name) for file in sample.files}
    is_dated = len(names) == 1 and len(sample.files) > 1 and not sample.has_a_record_a_file
    return is_dated and not (sample.preset or sample.keys or find_id(Fields(sample.records)))


class _Draft:
    def __init__(self, export: Sample, targets: Sample | None) -> None:
        self._export, self._targets, self._text = export, targets, JobText()
        self._fields = Fields(export.records)
        self._id = Identity([])
        self._labels: dict[str, Pointer] = {}

    def job(self) -> JobText:
        export, text = self._export, self._text
        count = counted(len(export.records), "record")
        text.offer(
            f"Drafted by twindiff init from {count if export.is_whole else f'a sample of {count}'}."
            " Paths are relative to this file, so save it in the folder where you ran init. Then:"
            " twindiff run --job FILE"
        )
        if export.preset == "kubernetes":
            self._cluster()
        elif export.preset and not self._targets:
            self._platform(export.preset)
        else:
            self._plain()
        self._format()
        self._cautions()
        text.choose("The report. Each run adds its date to it.", out=_REPORT)
        return text

    def _input(self, key: str, what: str) -> None:
        export, text = self._export, self._text
        name = export.files[0].format.name
        why = f"The export, in {_FORMATS.get(name, name.upper())}: {what}."
        if _DATE.search(export.given):
            why += " Write {date} for its date, and each night reads its own."
        if name == "csv" and key == "inputs":
            why += " Two cells are compared as text, unless your rules give them a tolerance."
        text.choose(why, **{key: redact(export.given)})
        samples = [one for one in (export, self._targets) if one and one.records_at is not None]
        if samples:
            whose = "The records" if samples[0] is export else "The targets"
            are = (
                "members of an object here, and their keys are their ids"
                if samples[0].keys
                else "in a list here"
            )
            root = ' "" is the whole file.' if samples[0].records_at == () else ""
            text.choose(f"{whose} are {are}.{root}", records_at=show(samples[0].records_at or ()))
        if len({sample.records_at for sample in samples}) > 1:
            text.undecided(
                "how to read the targets. They are wrapped in another way, and a job has one"
                " records_at. Save them as a plain list or as JSONL, and run init again."
            )

    def _format(self) -> None:
        """One flag holds for both feeds. Layers and manifests need none."""
        keys = self._text.keys
        needs_one = "target" in keys and keys.get("preset") != "kubernetes"
        samples = filter(None, [self._export, self._targets if needs_one else None])
        if formats := list(dict.fromkeys(sample.format for sample in samples if sample.format)):
            self._text.choose("The format, which a run would not assume.", format=formats[0])
        if len(formats) > 1:
            self._text.undecided(f"how to read the targets: they need the format {formats[1]}.")

    def _cluster(self) -> None:
        self._input("observed", "what the cluster has")
        why = "They are objects of Kubernetes. twindiff preset kubernetes prints its rules."
        self._text.choose(why, preset="kubernetes")
        if self._targets:
            self._text.choose("The manifests.", target=redact(self._targets.given))
        else:
            self._text.undecided("what they should be. Name your manifests:", target="manifests")

    def _platform(self, name: PresetName) -> None:
        export, preset = self._export, PRESETS[name]
        self._input("inputs", _BOTH_SIDES)
        self._text.choose(f"They are {_PLATFORMS[name]}.", preset=name)
        is_named = any(key in record for record in export.records for key in preset.ids)
        if not (is_named or (preset.named_after_file and export.has_a_record_a_file)):
            self._identity(outside=[(body,) for body in (*preset.bodies, "metadata", "previous")])
        elif is_named and (found := self._repeating([(key,) for key in preset.ids])):
            self._latest(found)
        self._choose_labels(at for at in label_fields(self._fields) if at[0] in _DETAILS)

    def _repeating(self, ids: list[Pointer]) -> Pointer | None:
        fields = self._fields
        parts = [at for at in ids if at in fields.columns]
        if not parts or fields.are_distinct(parts):
            return None
        return time_that_tells_apart(fields, parts)

    def _plain(self) -> None:
        export, text = self._export, self._text
        separator = self._nest()
        target, observed = find_sides(self._fields)
        if has_pairs := bool(target and observed and not self._targets):
            self._input("inputs", _BOTH_SIDES)
        else:
            self._input("observed", "what the devices report")
        if separator:
            text.choose(f"Its names are paths, with {separator} between the parts.", nest=separator)
        sides = [side for side in (target, observed) if side and has_pairs]
        self._identity(outside=sides)
        labels = [at for at in label_fields(self._fields) if at not in self._id.parts[:1]]
        if has_pairs:
            why = "Where a record has its target, and what was observed."
            text.choose(why, target_at=show(sides[0]), observed_at=show(sides[1]))
            # Within a side, a field is a setting unless its name says otherwise.
            self._choose_labels(
                at
                for at in labels
                if at[0] not in (sides[0][0], sides[1][0])
                or (at[:-1] == sides[1] and is_named_as_label(at[-1]))
            )
        elif self._targets:
            Meeting(export, self._fields, self._id.parts, self._targets).write(text, self._label)
            self._choose_labels(labels)
        else:
            self._peers(observed, labels)

    def _nest(self) -> str | None:
        """Flat names are split if that brings out the two sides, or the objects of the targets."""
        wanted = {at[0] for at in Fields(self._targets.records).objects} if self._targets else set()
        if all(find_sides(self._fields)) and not self._targets:
            return None
        names = list(dict.fromkeys(name for record in self._export.records for name in record))
        for separator in _SEPARATORS:
            with suppress(RecordError):
                tree = tree_of(names, separator)
                tops = {top: branch for top, branch in tree.items() if isinstance(branch, dict)}
                if all(find_sides(Fields([tops]))) or (wanted & tops.keys()) - set(names):
                    self._fields = Fields([_nested(tree, one) for one in self._export.records])
                    return separator
        return None

    def _identity(self, outside: Sequence[Pointer]) -> None:
        export, text = self._export, self._text
        if export.keys or export.sources[0].doc_id is not None:
            return
        found = find_id(self._fields, outside)
        are_files = export.has_a_record_a_file and len(export.files) > 1
        if are_files and (found is None or found.repeats or len(found.parts) > 1):
            text.choose("Each file is one device, named by its path.", id_from_path=True)
            return
        if found is None:
            text.undecided(
                "what the id is: no field that is named like one tells the records apart. Without"
                " an id, a night cannot be compared with the one before. Point at it:",
                id_at="/FIELD",
            )
            return
        self._id, why = found, "The id. No two records have the same."
        if len(found.parts) > 1:
            why = "A device has several records, so the id has two parts."
        elif found.latest_by:
            why = "The id."
        if found.repeats:
            why = (
                f"The id, though {counted(found.repeats, 'record')} would repeat one. Such devices"
                " are rejected, unless latest_by points at a time that orders their records."
            )
        text.choose(why, id_at=list(map(show, found.parts)))
        if found.latest_by:
            self._latest(found.latest_by)
        elif not export.is_whole and (time := times(self._fields)[:1]):
            why = "from a sample whether a device has several records. If so, take its newest:"
            text.undecided(why, latest_by=show(time[0]))

    def _latest(self, time: Pointer) -> None:
        self._text.choose("An id has several records. The newest counts.", latest_by=show(time))

    def _label(self, at: Pointer) -> str:
        """Returns its name, and has the job define it."""
        if at not in self._labels.values():
            names = (
                re.sub(r"\W+", "_", "_".join(keys)).strip("_").lower() for keys in (at[-1:], at)
            )
            taken = {"", "id", "date", *self._labels}
            name = next((one for one in names if one not in taken), f"label_{len(self._labels)}")
            self._labels[name] = at
        return next(name for name, pointer in self._labels.items() if pointer == at)

    def _choose_labels(self, candidates: Iterable[Pointer]) -> None:
        others = []
        for at in candidates:
            is_wanted = is_named_as_label(at[-1]) or at[0] in _DETAILS
            if is_wanted and len(self._labels) < _MOST_LABELS:
                self._label(at)
            elif at not in self._labels.values():
                others.append(show(at))
        also = (
            f" Add any of these that is no setting: {some_of(others, _MOST_LABELS)}."
            if others
            else ""
        )
        why = "Labels say which devices a problem is on, and choose some with --where."
        if self._labels:
            self._text.choose(why + also, labels={k: show(at) for k, at in self._labels.items()})
        elif others:
            why += (
                " No field is named like a site or a model. If this one is such a thing, name it:"
            )
            self._text.offer(why, labels={"NAME": others[0]})

    def _peers(self, observed: Pointer | None, labels: list[Pointer]) -> None:
        fields, text = self._fields, self._text
        bookkeeping = [*self._id.parts, *filter(None, [self._id.latest_by])]
        rest = {at for at in fields.columns if len(at) == 1 and at not in bookkeeping}
        rest -= {at for at in rest if at in fields.scalars and is_named_as_label(at[0])}
        # A member is the whole document only if that leaves no setting out.
        if (
            len(rest) == 1
            and (only := rest.pop()) in fields.objects
            and only in (observed, ("state",))
        ):
            text.choose("The part of a record that is compared.", observed_at=show(only))
            documents, inside = [one or {} for one in fields.columns[only]], show(only)
        else:
            documents, inside = [_without(one, bookkeeping) for one in fields.records], ""
        ids = zip(*map(fields.texts, self._id.parts), strict=True)
        rows = list({one: n for n, one in enumerate(ids)}.values() or range(len(documents)))
        sources = self._export.sources
        candidates = {
            name: [dict(file.labels).get(name) for file in sources] for name, _ in sources[0].labels
        }
        candidates |= {show(at): fields.texts(at) for at in labels[:_MOST_GROUPINGS]}
        found = best_grouping(
            [documents[row] for row in rows],
            {
                name: (name.removeprefix(inside), [values[row] for row in rows])
                for name, values in candidates.items()
            },
        )
        by = next((self._label(at) for at in labels if show(at) == found.field), found.field)
        self._choose_labels(labels)
        why = "It has no targets, so each device is compared with what most"
        if by:
            text.choose(
                f"{why} others of its {by} have. Grouped so, they agree on"
                f" {found.score.targeted:,} of their values, and {found.score.deviating:,} stand"
                f" out. As one group they would agree on {found.as_one_group.targeted:,}, and"
                f" {found.as_one_group.deviating:,} would stand out.",
                peers_by=by,
            )
        elif len(rows) < FEWEST_PEERS:
            few = f" Fewer than {FEWEST_PEERS} devices are judged from their second night on."
            text.choose(f"{why} others have.{few}", peers=True)
        elif found.score.targeted:
            text.choose(f"{why} others have. No field splits them into better groups.", peers=True)
        else:
            text.undecided(
                "what the devices should be: they have no targets, and agree on no value. Give init"
                " your targets as a second argument, or write a file of the values you want:",
                layers="base.yaml",
            )

    def _cautions(self) -> None:
        samples = [self._export, *filter(None, [self._targets])]
        faults = [fault for sample in samples for fault in sample.faults]
        for cause, count in Counter(fault.cause for fault in faults).most_common(1):
            self._text.offer(f"{counted(count, 'record')} could not be read: {cause}.")
        if any(sample.tally.ambiguous_values for sample in samples):
            self._text.undecided(
                "the version of YAML, on which values such as yes and no depend. If the files are"
                " written as for Ansible, or else with 1.2:",
                yaml="1.1",
            )
        some = self._fields.records[:: 1 + len(self._fields.records) // 500]
        if not self._export.preset and any(len(list(leaves(one))) > RECORD_FIELDS for one in some):
            self._text.offer(
                f"Some records have over {RECORD_FIELDS:,} values, and may be rejected. To compare"
                " them, raise max_fields in a rules file:",
                rules="rules.yaml",
            )


def _nested(tree: Tree, record: dict[str, Any]) -> dict[str, Any]:
    members = {
        key: record.get(branch) if isinstance(branch, str) else _nested(branch, record) or None
        for key, branch in tree.items()
    }
    return {key: value for key, value in members.items() if value is not None}


def _without(record: Any, pointers: Sequence[Pointer]) -> Any:
    if not (pointers and isinstance(record, dict)):
        return record
    return {
        key: _without(value, [at[1:] for at in pointers if at[0] == key])
        for key, value in record.items()
        if (key,) not in pointers
    }
