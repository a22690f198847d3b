"""Compares one pair, from files or from a request, with the same engine as a whole fleet."""

import difflib
from codecs import BOM_UTF8
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import date
from typing import Any

import msgspec

from pipeline.engine.compare import compare
from pipeline.job.diagnosis import yaml_warnings
from pipeline.read.files.formats.yaml import Yaml
from pipeline.read.files.units import TOO_LARGE
from pipeline.read.layout import Layout, check_layout
from pipeline.read.outcomes import FeedTally
from pipeline.read.pairing.batch import batch_of_one
from pipeline.read.records import raw
from pipeline.read.records.addresses import FeedPointers
from pipeline.read.records.reader import Record, RecordReader
from pipeline.report.tables import LEAVES, SIDES, STATUS_NAMES
from pipeline.rules import RulesSource
from pipeline.rules.book import Rulebook
from pipeline.rules.effects import Effects, TypesMet, require_secrets_found, rule_warnings
from pipeline.rules.files import load_rules
from pipeline.rules.options import RecordOptions
from pipeline.support.errors import RecordError, TransientError, UsageError
from pipeline.support.formatting import format_list, format_text
from pipeline.support.storage import Location
from pipeline.syntax import pointers
from pipeline.syntax.json_text import encode
from pipeline.syntax.values import MAX_RECORD_BYTES

_WHY_NOT_JUDGED = {
    "silent": "the observed document is empty, so there is nothing to judge",
    "untargeted": "the target has no leaf left to judge",
}


class Difference(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    conforms: bool
    not_judged: str | None = None
    """Why the pair was not judged, if it was not."""
    counts: dict[str, int]
    leaves: list[dict[str, Any]]
    warnings: list[str]


def diff(
    files: Sequence[Location], rules: RulesSource, layout: Layout, run_date: date
) -> Difference:
    """Compares the pair in `files`: one request, or a target and an observed document."""
    check_layout(layout, has_feeds=False)
    book, tally = Rulebook(load_rules(rules, layout.labels)), FeedTally()
    objects = [_read_object(file, Yaml(layout.yaml, tally)) for file in files]
    with _as_usage_errors(*files):
        is_request = len(files) == 1
        record = _read_request(objects[0], layout) if is_request else _join_sides(objects, layout)
        name = files[-1].shown.rpartition("/")[2]
        result, effects = _compare_record(record, name, book, run_date)
    require_secrets_found(book.rules, effects)
    paths = [leaf["path"] for leaf in result.leaves]
    idle = rule_warnings(book.rules, effects, lambda: paths, run_date, of_a_fleet=False)
    return msgspec.structs.replace(result, warnings=[*yaml_warnings(tally), *idle])


def diff_request(
    text: bytes, book: Rulebook, layout: Layout, run_date: date
) -> tuple[Difference, list[str]]:
    """Compares a request in JSON. Raises `RecordError` if a run would reject the request.

    Warnings about the rules are returned separately. They name none of the request's paths, and
    only one pair of types for a tolerance, so the rules alone limit what they can say.
    """
    record = _read_request(raw.parse_record(text.removeprefix(BOM_UTF8)), layout)
    result, effects = _compare_record(record, "request", book, run_date)
    types_met = sorted((row for row in effects if isinstance(row.outcome, TypesMet)), key=repr)
    others = (row for row in effects if not isinstance(row.outcome, TypesMet))
    effects = Effects([*others, *{row.rule: row for row in types_met}.values()])
    return result, rule_warnings(book.rules, effects, list, run_date, of_a_fleet=False)


def _compare_record(
    record: Record, name: str, book: Rulebook, run_date: date
) -> tuple[Difference, Effects]:
    (comparison,) = compare(batch_of_one(record, name), book, run_date)
    for error in comparison.errors.values():
        raise RecordError(error.reason, error.advised or error.cause, error.detail)

    rows = comparison.rows[[column.name for column in LEAVES.columns if column.name != "doc_id"]]
    named = {"doc_id": comparison.pairs["doc_id"][0].as_py()}
    leaves = [named | row for row in rows.iter_rows(named=True)]
    leaves.sort(key=lambda leaf: pointers.natural_sort_key(leaf["path"]))
    not_judged = _WHY_NOT_JUDGED.get(comparison.presence[0])
    return Difference(
        conforms=not (not_judged or rows["deviates"].any()),
        not_judged=not_judged,
        counts={name: sum(leaf["status"] == name for leaf in leaves) for name in STATUS_NAMES},
        leaves=leaves,
        warnings=[],
    ), comparison.effects


def _read_request(members: raw.Members, layout: Layout) -> Record:
    tally = FeedTally()
    (record,) = RecordReader(layout, "pairs", tally).read(members)
    if unknown := tally.skipped_fields:
        names = format_list(name + _spelling_hint(name) for name in map(format_text, unknown))
        raise RecordError("invalid_record", f"unknown fields in the request: {names}")
    if record.error:
        raise record.error
    return record


def _spelling_hint(field: str) -> str:
    likely = difflib.get_close_matches(field, ["doc_id", *SIDES, *RecordOptions.model_fields], 1)
    return "".join(f" (did you mean {name}?)" for name in likely)


def _join_sides(sides: Sequence[raw.Members], layout: Layout) -> Record:
    target, observed = sides
    addresses = FeedPointers(layout, "observed")
    labels = dict(addresses.labels_in(target)) | dict(addresses.labels_in(observed))
    return Record(
        labels=tuple(sorted(labels.items())),
        target=encode(target),
        observed=encode(observed),
    )


def _read_object(file: Location, yaml: Yaml) -> raw.Members:
    try:
        with file.open() as stream:
            content = stream.read(MAX_RECORD_BYTES + 1)
    except OSError as error:
        cause = error.strerror or type(error).__name__
        raise TransientError(f"cannot read {file}: {cause}") from None
    with _as_usage_errors(file):
        if len(content) > MAX_RECORD_BYTES:
            raise TOO_LARGE.without_traceback()
        if file.path.rpartition(".")[2].lower() in Yaml.extensions:
            return yaml.parse_record(content, file.shown)
        return raw.parse_record(content.removeprefix(BOM_UTF8))


@contextmanager
def _as_usage_errors(*files: Location) -> Iterator[None]:
    try:
        yield
    except RecordError as error:
        names = " and ".join(map(str, files))
        raise UsageError(f"{names}: {error.reason}: {error.message}") from None
