"""Tells from the start of a file what form it has: its format, its header, its envelope.

Reads a sample of an export, from all over it where its format allows.
"""

import json
import re
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice, pairwise
from posixpath import splitext
from typing import Any

from pydantic_core import from_json

from pipeline.advise.init.fields import Fields, Number, find_sides, is_number, rank_as_id
from pipeline.read.files.finding import (
    OwnFiles,
    Reading,
    find_files,
    input_file,
    may_need_format,
    template_in,
)
from pipeline.read.files.formats import FORMATS
from pipeline.read.files.formats.csv import SEPARATORS, cells_in
from pipeline.read.files.openers import saved
from pipeline.read.files.units import InputFile, Slice, evenly, read_blocks, reading
from pipeline.read.files.walk import walk
from pipeline.read.intake import chunks_in
from pipeline.read.layout import Envelope, Layout, PresetName
from pipeline.read.outcomes import FeedTally
from pipeline.read.records.addresses import Wanted
from pipeline.read.records.presets import PRESETS
from pipeline.report.format import today
from pipeline.secrets.defaults import is_secret_text
from pipeline.support.errors import RecordError, UsageError
from pipeline.support.storage import Location
from pipeline.syntax.json_text import encode
from pipeline.syntax.pointers import Pointer
from pipeline.syntax.yaml_text import YamlError, YamlText

_BLOCKS_LOOKED_AT, _VALUES_LOOKED_AT, _LINES_LOOKED_AT, _DEEPEST = 4, 200, 200, 5
_SURELY_WHOLE = 1 << 18
_EXPORT = "export its records as JSONL or Parquet"
_SIGNATURES = {
    b"|".join([BOM_UTF16_LE, BOM_UTF16_BE, rb"[{\[]\0", rb"\0[{\[]"]): (
        'UTF-16: save it as UTF-8 (in Excel, as "CSV UTF-8")'
    ),
    rb"\x1f\x8b": "gzip: end its name with .gz, or unpack it",
    rb"\x28\xb5\x2f\xfd": "Zstandard: end its name with .zst, or unpack it",
    rb"BZh[1-9]1AY": "bzip2: unpack it",
    rb"\xfd7zXZ": "xz: unpack it",
    rb"PK\x03\x04": 'a zip archive or a spreadsheet: unpack it, or save the sheet as "CSV UTF-8"',
    rb"SQLite format 3\0": f"a SQLite database: {_EXPORT}",
    rb"(?s).{8}DUCK..\0\0": f"a DuckDB database: {_EXPORT}",
    rb"ARROW1\0": f"an Arrow or Feather file: {_EXPORT}",
    rb"Obj\x01": f"Avro: {_EXPORT}",
    rb"\{.*\}\r\{": "text whose lines end with CR alone: save it with LF or CRLF",
}
"""Files that no flag makes readable. The library `filetype` knows only half of these, and it takes
a CSV file whose first column is `SQLi_count` for a database."""
_STARTS_JSON = re.compile(r"\s*(\{|\[\s*[{\]])")
_STARTS_YAML = re.compile(r"(\s*#(?!TYPE ).*\n)*\s*(---|%YAML|- |[\w\"'./-]+:\s)")
_USUAL_LISTS = re.compile(r"(?i)value|items|results?|data|records|rows|devices|hosts|hits|nodes")


def start_of(file: InputFile) -> str:
    """Refuses a file that no flag would make readable."""
    with reading(file):
        start = b"".join(islice(read_blocks(Slice(file)), _BLOCKS_LOOKED_AT))
    for signature, kind in _SIGNATURES.items():
        if re.match(signature, start[:4096]):
            raise UsageError(f"{file.location} looks like {kind}")
    return start.removeprefix(BOM_UTF8).decode(errors="replace")


def format_of(start: str) -> str | None:
    if start.startswith("PAR1"):
        return "parquet"
    if _STARTS_JSON.match(start):
        return "json"
    if _STARTS_YAML.match(start):
        return "yaml"
    return "csv" if len(_table(start)[-1]) > 1 else None


def is_one_record_a_line(start: str) -> bool:
    with suppress(ValueError, RecursionError):
        first, *_ = start.lstrip().split("\n", 1)
        return isinstance(json.loads(first), dict)
    return False


def _table(start: str) -> list[list[str]]:
    """Splits the first lines by the separator that gives most of them the same width."""

    def evenness(rows: list[list[str]]) -> int:
        return max(Counter(len(row) for row in rows if len(row) > 1).values(), default=0)

    lines = [line for line in start.splitlines()[:_LINES_LOOKED_AT] if line.strip()] or [""]
    tables = ([cells_in(line, separator) for line in lines] for separator in SEPARATORS[::-1])
    rows = max(tables, key=evenness)
    return [row for row in rows if len(row) > 1] or rows


def column_of_ids(start: str, file: InputFile) -> str:
    """Returns the name by which to find a CSV file's header. The widest row is one, if any is."""
    rows = _table(start)
    widest = max(rows, key=lambda row: sum(map(bool, row)))
    named = (row for row in rows[: rows.index(widest) + 1] if any(map(rank_as_id, row)))
    header = max(named, key=lambda row: sum(map(bool, row)), default=widest)
    below = rows[rows.index(header) + 1 :]
    for column, name in enumerate(header):
        # Of ids such as sn1 and sn2, only the digits differ.
        shapes = {re.sub("[0-9]+", "0", row[column]) for row in below if len(row) > column}
        if name and (
            re.sub("[0-9]+", "0", name) in shapes or is_number(name) or is_secret_text(name)
        ):
            raise UsageError(f"{file.location} seems to have no header; add a row of names")
    return max(filter(None, header), key=rank_as_id, default="")


def first_values(start: str, format_name: str) -> list[Any]:
    """The last may be cut short."""
    values: list[Any] = []
    if format_name == "yaml":
        with suppress(YamlError):
            lines = start.rpartition("\n")[0] if len(start) > _SURELY_WHOLE else start
            values = YamlText(lines, "1.2").documents()
    elif format_name in ("json", "jsonl"):
        decoder, rest = json.JSONDecoder(), start.lstrip()
        with suppress(ValueError, RecursionError):
            while rest and len(values) < _VALUES_LOOKED_AT:
                try:
                    value, end = decoder.raw_decode(rest)
                except ValueError:
                    value, end = from_json(rest, allow_partial=True), len(rest)
                values.append(value)
                rest = rest[end:].lstrip()
    flat = (one for value in values for one in (value if isinstance(value, list) else [value]))
    return [value for value in islice(flat, _VALUES_LOOKED_AT) if isinstance(value, dict)]


def preset_of(values: Sequence[dict[str, Any]]) -> PresetName | None:
    found = Counter(map(_platform, values)).most_common(1)
    return found[0][0] if found else None


def _platform(value: dict[str, Any]) -> PresetName | None:
    def has_a_side(holder: object) -> bool:
        return isinstance(holder, dict) and not holder.keys().isdisjoint(("desired", "reported"))

    page = value.get("things") or value.get("items")
    if isinstance(page, list) and isinstance(page[0], dict):
        return _platform(page[0])
    if value.get("kind") == "List" or ("kind" in value and isinstance(value.get("metadata"), dict)):
        return "kubernetes"
    if "thingId" in value and "features" in value:
        return "ditto"
    if has_a_side(value.get("properties")) or {"id", "authentication"} <= value.keys():
        return "azure-twin"
    current = value["current"] if isinstance(value.get("current"), dict) else value
    is_aws = has_a_side(current.get("state")) or {"thingName", "shadow"} <= value.keys()
    return "aws-shadow" if is_aws else None


def envelope_of(values: Sequence[dict[str, Any]]) -> Pointer | None:
    """Returns where the records are, if the values are none themselves.

    That is the list, or the object of like objects, that makes up most of them.
    """
    fields = Fields(values)
    if not values or all(find_sides(fields)):
        return None
    has_own_id = any(rank_as_id(at[0]) for at in fields.scalars if len(at) == 1)
    held: defaultdict[Pointer, list[Any]] = defaultdict(list)
    for value in values:
        for pointer, container in _containers(value, ()):
            held[pointer].append(container)
    size = len(str(values))
    # A list of one may be a step on the way, as a play is in Ansible's output.
    for pointer in sorted(held, key=lambda at: (sum(map(len, held[at])) < 2, len(at))):
        is_usual = bool(pointer and _USUAL_LISTS.fullmatch(pointer[-1]))
        share = len(str(held[pointer])) / size
        if is_usual and len(values) == 1:
            is_the_bulk = share > 0.2
        else:
            is_the_bulk = share > 0.5 and not has_own_id
        if is_the_bulk and _are_records(held[pointer]):
            return pointer
    return None


def _containers(value: Any, pointer: Pointer) -> Iterator[tuple[Pointer, Any]]:
    """Yields those in which most things are objects."""
    children = list(value.values() if isinstance(value, dict) else value)
    if 2 * sum(isinstance(child, dict) for child in children) > len(children):
        yield pointer, value
    members = (
        value.items() if isinstance(value, dict) else [("0", value[0])] if len(value) == 1 else []
    )
    for key, child in islice(members, 50) if len(pointer) < _DEEPEST else ():
        if isinstance(child, dict | list):
            yield from _containers(child, (*pointer, key))


def _are_records(containers: Sequence[Any]) -> bool:
    """What comes again in each value, as `eth0` does in each host's file, is no device."""
    if all(isinstance(container, dict) for container in containers):
        keys = [key for container in containers for key in container]
        members = [one for each in containers for one in each.values() if isinstance(one, dict)]
        uses = Counter(key for member in members for key in member)
        shared = sum(count for count in uses.values() if 2 * count > len(members) and count > 1)
        return len(set(keys)) == len(keys) and 2 * shared > uses.total()
    fields = Fields([one for container in containers for one in container if isinstance(one, dict)])
    return len(containers) == 1 or any(
        rank_as_id(at[-1]) and fields.are_distinct([at]) for at in fields.scalars
    )


MOST_RECORDS, _MOST_BYTES = 10_000, 8 << 20
_MOST_FILES, _PLACES, _FILES_FOR_THE_FORM = 1000, 16, 8
_DECODER = json.JSONDecoder(parse_int=Number, parse_float=Number, parse_constant=Number)


@dataclass
class Sample:
    given: str
    files: list[InputFile]
    format: str | None = None
    """The `--format` that it needs."""
    preset: PresetName | None = None
    records_at: Pointer | None = None
    records: list[dict[str, Any]] = field(default_factory=list)
    """Copies count once. A string at the top that holds a JSON object is that object."""
    sources: list[InputFile] = field(default_factory=list)
    """The file of each record."""
    keys: list[str] = field(default_factory=list)
    """If the records are the members of an object."""
    faults: list[RecordError] = field(default_factory=list)
    is_whole: bool = True
    tally: FeedTally = field(default_factory=FeedTally)

    @property
    def has_a_record_a_file(self) -> bool:
        return len({file.name for file in self.sources}) == len(self.records) and not self.keys


def take_sample(given: str, report: Location, scratch: Location) -> Sample:
    sample = _found(given, OwnFiles(report.real_path(), frozenset()), scratch)
    files = [sample.files[n] for n in evenly(len(sample.files), _MOST_FILES)]
    ids = _find_the_form(sample, [file for file in files if file.format.is_text and file.size])
    preset = PRESETS[sample.preset] if sample.preset else None
    envelope = None if sample.records_at is None else Envelope(sample.records_at)
    if preset and not envelope:
        envelope = Envelope((preset.page,), is_optional=True) if preset.page else preset.envelope
    files = [
        replace(file, envelope=envelope) if file.format.has_envelopes else file for file in files
    ]
    slices = list(_slices(files))
    seen: set[object] = set()
    sample.is_whole = len(files) == len(sample.files)
    for slice_ in slices:
        _read(sample, slice_, Wanted((), None, ids=ids), len(slices), seen)
    if not sample.records:
        why = "".join(f": {fault.message}" for fault in sample.faults[:1])
        raise UsageError(f"found no record in {Location.of(given)}{why}")
    return sample


def _found(given: str, own: OwnFiles, scratch: Location) -> Sample:
    """Finds the files as a run would, under the `--format` that their content asks for."""
    inputs = [template_in(given, today()) or given]
    try:
        files, name = find_files(inputs, Reading(), own).files, None
    except UsageError:
        found = (one for one in walk(given, own.hold) if not one.is_hidden and may_need_format(one))
        named = (input_file(one._replace(is_named=True), Reading()) for one in found)
        if not (first := next((file for file in named if file and file.size), None)):
            raise
        name = _format_of(first) if first.is_format_assumed else first.format.name
        files = find_files(inputs, Reading(FORMATS[name]), own).files
        # Such a folder may also hold what is no data, as `hosts.ini`.
        files = [one for one in files if splitext(one.name)[1] != ".ini"] or files
    files = [saved(file, scratch / "stdin") if file.is_piped else file for file in files]
    if assumed := next((file for file in files if file.is_format_assumed and file.size), None):
        name = _format_of(assumed)
        files = [
            replace(one, format=FORMATS[name]) if one.is_format_assumed else one for one in files
        ]
    return Sample(given, files, None if assumed and name == "jsonl" else name)


def _format_of(file: InputFile) -> str:
    start = start_of(file)
    if not (name := format_of(start)):
        raise UsageError(f"{file.location} is no JSON, YAML, CSV or Parquet")
    return "jsonl" if name == "json" and is_one_record_a_line(start) else name


def _find_the_form(sample: Sample, texts: Sequence[InputFile]) -> frozenset[str]:
    """Sets its preset and envelope. Returns the names by which to find the headers of CSV files."""
    values, ids = [], set()
    for file in texts[:_FILES_FOR_THE_FORM]:
        start, name = start_of(file), file.format.name
        seen = format_of(start)
        if name.startswith("json") and seen not in ("json", None) and not start.startswith("["):
            raise UsageError(f"{file.location} looks like {seen}: end its name with .{seen}")
        if name == "csv" and seen != "json":
            ids.add(column_of_ids(start, file))
        if name == "jsonl" and start.lstrip().startswith("["):
            sample.records_at = ()
        values += first_values(start, name)
    sample.preset = preset_of(values)
    if not sample.preset and all(file.doc_id is None for file in texts):
        envelope = envelope_of(values)
        sample.records_at = sample.records_at if envelope is None else envelope
        if envelope:
            lists = (_at(value, envelope) for value in values)
            inner = (one for each in lists if isinstance(each, list) for one in each)
            sample.preset = preset_of([one for one in inner if isinstance(one, dict)])
    return frozenset(ids)


def _at(value: Any, pointer: Pointer) -> Any:
    for key in pointer:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _slices(files: Sequence[InputFile]) -> Iterator[Slice]:
    """An export may be sorted by model, so a large file is read in several places."""
    for file in files:
        starts = [0]
        if len(files) < _PLACES and file.weight > _MOST_BYTES and not file.envelope:
            with reading(file):
                starts = file.format.slice_starts(file, _PLACES // len(files), 1)
        yield from (Slice(file, start or 0, stop) for start, stop in pairwise([*starts, None]))


def _read(sample: Sample, slice_: Slice, wanted: Wanted, shares: int, seen: set[object]) -> None:
    file = slice_.file
    format_ = file.format.for_run(Layout(preset=sample.preset), sample.tally)
    records_left, bytes_left = MOST_RECORDS // shares, _MOST_BYTES // shares // file.format.effort
    for chunk in chunks_in(slice_, format_, wanted):
        for number, entry in chunk.entries:
            if min(records_left, bytes_left) <= 0:
                sample.is_whole = False
                return
            records_left -= 1
            if isinstance(entry, RecordError):
                sample.faults.append(entry)
                continue
            text, key = bytes(encode(entry)), chunk.keys.get(number)
            bytes_left -= len(text)
            # Files with one record each are told apart by their names.
            copy = (text, key, file.name if len(chunk.entries) == 1 else None)
            if copy not in seen and (record := _parsed(text.decode())) is not None:
                seen.add(copy)
                sample.records.append({name: _opened(value) for name, value in record.items()})
                sample.sources.append(file)
                sample.keys += [] if key is None else [key]


def _parsed(text: str) -> dict[str, Any] | None:
    with suppress(ValueError, RecursionError):
        return value if isinstance(value := _DECODER.decode(text), dict) else None
    return None


def _opened(value: Any) -> Any:
    inner = _parsed(value) if isinstance(value, str) and value.startswith("{") else None
    return value if inner is None else inner
