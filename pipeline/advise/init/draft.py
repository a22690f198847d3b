"""Drafts a job file from a sample of an export, with a comment on each choice."""

import re
import tempfile
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from pipeline.advise.init.fields import (
    Fields,
    RecordKey,
    find_id,
    find_labels,
    find_ordering_time,
    find_sides,
    find_times,
    is_named_as_label,
)
from pipeline.advise.init.sample import Sample, take_sample
from pipeline.advise.init.targets import JobText, TargetMatcher, choose_grouping, flatten
from pipeline.read.layout import PresetName
from pipeline.read.records.flat import NameTree, nest_names
from pipeline.read.records.presets import PRESETS
from pipeline.rules.options import MAX_RECORD_FIELDS
from pipeline.support.errors import RecordError
from pipeline.support.formatting import format_count, format_list
from pipeline.support.storage import Location, redact, translate_s3_errors
from pipeline.syntax.pointers import Pointer, to_text
from pipeline.targets.settings import MIN_PEERS

_REPORT_FOLDER = "report"
_DATE = re.compile("[0-9]{4}-[0-9]{2}-[0-9]{2}")
_SEPARATORS = (".", "__", "/", "_")
_MAX_LABELS, _MAX_GROUPINGS, _MAX_SIZE_CHECKS = 6, 30, 500
_BOTH_SIDES = "each record has what a device should be, and what it is"
_FORMAT_NAMES = {"parquet": "Parquet", "stream": "a Delta table"}
_PLATFORM_NAMES = {
    "aws-shadow": "shadows from AWS IoT",
    "azure-twin": "device twins from Azure IoT Hub",
    "ditto": "things from Eclipse Ditto",
}
_TAG_MEMBERS = ("tags", "attributes", "thingTypeName")
"""The members in which the platforms keep an owner's own labels of a device."""


def draft_job(export: str, targets: str | None = None) -> str:
    with tempfile.TemporaryDirectory(prefix="twindiff-") as scratch, translate_s3_errors():
        locations = Location.of(_REPORT_FOLDER), Location.of(scratch)
        sample = take_sample(export, *locations)
        if _is_one_file_per_night(sample):
            sample = take_sample(max(file.location.shown for file in sample.files), *locations)
        targets_sample = None if targets is None else take_sample(targets, *locations)
        return str(_JobDrafter(sample, targets_sample).draft())


def _is_one_file_per_night(sample: Sample) -> bool:
    """Whether the files are nightly exports: named by date, with ids that repeat unordered."""
    names = {_DATE.sub("", file.name) for file in sample.files}
    is_dated = len(names) == 1 and len(sample.files) > 1 and not sample.has_one_record_per_file
    return is_dated and not (sample.preset or sample.keys or find_id(Fields(sample.records)))


class _JobDrafter:
    def __init__(self, export: Sample, targets: Sample | None) -> None:
        self._export, self._targets, self._text = export, targets, JobText()
        self._fields = Fields(export.records)
        self._id = RecordKey([])
        self._labels: dict[str, Pointer] = {}

    def draft(self) -> JobText:
        export, text = self._export, self._text
        count = format_count(len(export.records), "record")
        text.offer(
            f"Drafted by twindiff init from {'' if export.is_complete else 'a sample of '}{count}."
            " Paths are relative to this file, so save it in the folder where you ran init. Then:"
            " twindiff run --job FILE"
        )
        if export.preset == "kubernetes":
            self._draft_kubernetes()
        elif export.preset and not self._targets:
            self._draft_platform(export.preset)
        else:
            self._draft_plain()
        self._choose_format()
        self._add_warnings()
        text.choose("The report. Each run adds its date to it.", out=_REPORT_FOLDER)
        return text

    def _choose_input(self, key: str, what: str) -> None:
        export, text = self._export, self._text
        name = export.files[0].format.name
        why = f"The export, in {_FORMAT_NAMES.get(name, name.upper())}: {what}."
        if _DATE.search(export.given):
            why += " Write {date} for its date, and each night reads its own."
        if name == "csv" and key == "inputs":
            why += " Two cells are compared as text, unless your rules give them a tolerance."
        text.choose(why, **{key: redact(export.given)})
        samples = [one for one in (export, self._targets) if one and one.records_at is not None]
        if samples:
            whose = "The records" if samples[0] is export else "The targets"
            members = "members of an object here, and their keys are their ids"
            are = members if samples[0].keys else "in a list here"
            root = ' "" is the whole file.' if samples[0].records_at == () else ""
            text.choose(
                f"{whose} are {are}.{root}", records_at=to_text(samples[0].records_at or ())
            )
        if len({sample.records_at for sample in samples}) > 1:
            text.undecided(
                "how to read the targets. They are wrapped in another way, and a job has one"
                " records_at. Save them as a plain list or as JSONL, and run init again."
            )

    def _choose_format(self) -> None:
        """Writes `format`, which holds for both feeds. Layers and manifests need none."""
        keys = self._text.keys
        needs_one = "target" in keys and keys.get("preset") != "kubernetes"
        samples = filter(None, [self._export, self._targets if needs_one else None])
        if formats := list(dict.fromkeys(sample.format for sample in samples if sample.format)):
            self._text.choose("The format, which a run would not assume.", format=formats[0])
        if len(formats) > 1:
            self._text.undecided(f"how to read the targets: they need the format {formats[1]}.")

    def _draft_kubernetes(self) -> None:
        self._choose_input("observed", "what the cluster has")
        why = "They are objects of Kubernetes. twindiff preset kubernetes prints its rules."
        self._text.choose(why, preset="kubernetes")
        if self._targets:
            self._text.choose("The manifests.", target=redact(self._targets.given))
        else:
            self._text.undecided("what they should be. Name your manifests:", target="manifests")

    def _draft_platform(self, name: PresetName) -> None:
        export, preset = self._export, PRESETS[name]
        self._choose_input("inputs", _BOTH_SIDES)
        self._text.choose(f"They are {_PLATFORM_NAMES[name]}.", preset=name)
        has_ids = any(key in record for record in export.records for key in preset.ids)
        if not (has_ids or (preset.named_after_file and export.has_one_record_per_file)):
            self._choose_id(excluded=[(body,) for body in (*preset.bodies, "metadata", "previous")])
        elif has_ids:
            fields = self._fields
            ids: list[Pointer] = [(key,) for key in preset.ids if (key,) in fields.columns]
            if ids and not fields.are_distinct(ids) and (time := find_ordering_time(fields, ids)):
                self._choose_latest_by(time)
        self._choose_labels(at for at in find_labels(self._fields) if at[0] in _TAG_MEMBERS)

    def _draft_plain(self) -> None:
        export, text = self._export, self._text
        separator = self._nest_flat_names()
        target, observed = find_sides(self._fields)
        if has_pairs := bool(target and observed and not self._targets):
            self._choose_input("inputs", _BOTH_SIDES)
        else:
            self._choose_input("observed", "what the devices report")
        if separator:
            text.choose(f"Its names are paths, with {separator} between the parts.", nest=separator)
        sides = [side for side in (target, observed) if side and has_pairs]
        self._choose_id(excluded=sides)
        labels = [at for at in find_labels(self._fields) if at not in self._id.parts[:1]]
        if has_pairs:
            why = "Where a record has its target, and what was observed."
            text.choose(why, target_at=to_text(sides[0]), observed_at=to_text(sides[1]))
            # Within a side, a field is a setting unless its name says otherwise.
            self._choose_labels(
                at
                for at in labels
                if at[0] not in (sides[0][0], sides[1][0])
                or (at[:-1] == sides[1] and is_named_as_label(at[-1]))
            )
        elif self._targets:
            matcher = TargetMatcher(export, self._fields, self._id.parts, self._targets)
            matcher.write(text, self._define_label)
            self._choose_labels(labels)
        else:
            self._choose_peers(observed, labels)

    def _nest_flat_names(self) -> str | None:
        """Finds a separator that nests flat names into two sides, or into the targets' objects."""
        wanted = {at[0] for at in Fields(self._targets.records).objects} if self._targets else set()
        if all(find_sides(self._fields)) and not self._targets:
            return None
        names = list(dict.fromkeys(name for record in self._export.records for name in record))
        for separator in _SEPARATORS:
            with suppress(RecordError):
                tree = nest_names(names, separator)
                tops = {top: branch for top, branch in tree.items() if isinstance(branch, dict)}
                if all(find_sides(Fields([tops]))) or (wanted & tops.keys()) - set(names):
                    self._fields = Fields([_nest_record(tree, one) for one in self._export.records])
                    return separator
        return None

    def _choose_id(self, excluded: Sequence[Pointer]) -> None:
        export, text = self._export, self._text
        if export.keys or export.sources[0].doc_id is not None:
            return
        found = find_id(self._fields, excluded)
        are_files = export.has_one_record_per_file and len(export.files) > 1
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
                f"The id, though {format_count(found.repeats, 'record')} would repeat one. Such"
                " devices are rejected, unless latest_by points at a time that orders their"
                " records."
            )
        text.choose(why, id_at=list(map(to_text, found.parts)))
        if found.latest_by:
            self._choose_latest_by(found.latest_by)
        elif not export.is_complete and (time := find_times(self._fields)[:1]):
            why = "from a sample whether a device has several records. If so, take its newest:"
            text.undecided(why, latest_by=to_text(time[0]))

    def _choose_latest_by(self, time: Pointer) -> None:
        self._text.choose("An id has several records. The newest counts.", latest_by=to_text(time))

    def _define_label(self, at: Pointer) -> str:
        """Returns the name of a field's label, and adds the label to the job if it is new."""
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
            is_wanted = is_named_as_label(at[-1]) or at[0] in _TAG_MEMBERS
            if is_wanted and len(self._labels) < _MAX_LABELS:
                self._define_label(at)
            elif at not in self._labels.values():
                others.append(to_text(at))
        why = "Labels say which devices a problem is on, and choose some with --where."
        if self._labels:
            if others:
                why += f" Add any of these that is no setting: {format_list(others, _MAX_LABELS)}."
            self._text.choose(why, labels={k: to_text(at) for k, at in self._labels.items()})
        elif others:
            hint = "No field is named like a site or a model. If this one is such a thing, name it:"
            self._text.offer(f"{why} {hint}", labels={"NAME": others[0]})

    def _choose_peers(self, observed: Pointer | None, labels: list[Pointer]) -> None:
        fields, text = self._fields, self._text
        metadata = [*self._id.parts, *filter(None, [self._id.latest_by])]
        rest = {at for at in fields.columns if len(at) == 1 and at not in metadata}
        rest -= {at for at in rest if at in fields.scalars and is_named_as_label(at[0])}
        # One member is taken for the document only if no setting lies outside that member.
        wrappers = [at for at in fields.objects if at in (observed, ("state",))]
        if len(rest) == 1 and (only := rest.pop()) in wrappers:
            text.choose("The part of a record that is compared.", observed_at=to_text(only))
            documents, prefix = [one or {} for one in fields.columns[only]], to_text(only)
        else:
            documents, prefix = [_drop_fields(one, metadata) for one in fields.records], ""
        ids = zip(*map(fields.texts, self._id.parts), strict=True)
        rows = list({one: n for n, one in enumerate(ids)}.values() or range(len(documents)))
        sources = self._export.sources
        candidates = {
            name: [dict(file.labels).get(name) for file in sources] for name, _ in sources[0].labels
        }
        candidates |= {to_text(at): fields.texts(at) for at in labels[:_MAX_GROUPINGS]}
        groupings = {
            name: (name.removeprefix(prefix), [values[row] for row in rows])
            for name, values in candidates.items()
        }
        found = choose_grouping([documents[row] for row in rows], groupings)
        by = next(
            (self._define_label(at) for at in labels if to_text(at) == found.field), found.field
        )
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
        elif len(rows) < MIN_PEERS:
            few = f" Fewer than {MIN_PEERS} devices are judged from their second night on."
            text.choose(f"{why} others have.{few}", peers=True)
        elif found.score.targeted:
            text.choose(f"{why} others have. No field splits them into better groups.", peers=True)
        else:
            text.undecided(
                "what the devices should be: they have no targets, and agree on no value. Give init"
                " your targets as a second argument, or write a file of the values you want:",
                layers="base.yaml",
            )

    def _add_warnings(self) -> None:
        samples = [self._export, *filter(None, [self._targets])]
        errors = [error for sample in samples for error in sample.errors]
        for cause, count in Counter(error.cause for error in errors).most_common(1):
            self._text.offer(f"{format_count(count, 'record')} could not be read: {cause}.")
        if any(sample.tally.ambiguous_values for sample in samples):
            self._text.undecided(
                "the version of YAML, on which values such as yes and no depend. If the files are"
                " written as for Ansible, or else with 1.2:",
                yaml="1.1",
            )
        some = self._fields.records[:: 1 + len(self._fields.records) // _MAX_SIZE_CHECKS]
        if not self._export.preset and any(
            len(list(flatten(one))) > MAX_RECORD_FIELDS for one in some
        ):
            self._text.offer(
                f"Some records have over {MAX_RECORD_FIELDS:,} values, and may be rejected. To"
                " compare them, raise max_fields in a rules file:",
                rules="rules.yaml",
            )


def _nest_record(tree: NameTree, record: dict[str, Any]) -> dict[str, Any]:
    members = {
        key: record.get(branch) if isinstance(branch, str) else _nest_record(branch, record) or None
        for key, branch in tree.items()
    }
    return {key: value for key, value in members.items() if value is not None}


def _drop_fields(record: Any, pointers: Sequence[Pointer]) -> Any:
    if not (pointers and isinstance(record, dict)):
        return record
    return {
        key: _drop_fields(value, [at[1:] for at in pointers if at[0] == key])
        for key, value in record.items()
        if (key,) not in pointers
    }
