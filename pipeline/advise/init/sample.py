"""Samples the records of an export, after detecting its format, header, envelope and preset."""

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

from pipeline.advise.init.fields import Fields, NumberText, find_sides, is_number, rank_as_id
from pipeline.read.files.finding import (
    FileOptions,
    OwnFiles,
    find_files,
    may_need_format,
    parse_template,
    to_input_file,
)
from pipeline.read.files.formats import FORMATS
from pipeline.read.files.formats.csv import SEPARATORS, split_cells
from pipeline.read.files.openers import copy_standard_input
from pipeline.read.files.units import (
    InputFile,
    Slice,
    even_starts,
    read_blocks,
    read_errors_as_transient,
)
from pipeline.read.files.walk import walk
from pipeline.read.intake import read_chunks
from pipeline.read.layout import Envelope, Layout, PresetName
from pipeline.read.outcomes import FeedTally
from pipeline.read.records.addresses import WantedFields
from pipeline.read.records.presets import PRESETS
from pipeline.report.format import today
from pipeline.secrets.defaults import is_secret_text
from pipeline.support.errors import RecordError, UsageError
from pipeline.support.storage import Location
from pipeline.syntax.json_text import encode
from pipeline.syntax.pointers import Pointer
from pipeline.syntax.yaml_text import YamlError, YamlText

MAX_RECORDS, _MAX_BYTES, _MAX_FILES = 10_000, 8 << 20, 1000
_MAX_SLICES = 16
_FILES_TO_SNIFF, _BLOCKS_TO_SNIFF, _VALUES_TO_SNIFF, _LINES_TO_SNIFF = 8, 4, 200, 200
_MAX_ENVELOPE_DEPTH, _MAX_MEMBERS = 5, 50
_MAX_UNCUT_HEAD = 1 << 18  # A longer head of a file may end in the middle of a line.
_DECODER = json.JSONDecoder(parse_int=NumberText, parse_float=NumberText, parse_constant=NumberText)
_EXPORT_ADVICE = "export its records as JSONL or Parquet"
_SIGNATURES = {
    b"|".join([BOM_UTF16_LE, BOM_UTF16_BE, rb"[{\[]\0", rb"\0[{\[]"]): (
        'UTF-16: save it as UTF-8 (in Excel, as "CSV UTF-8")'
    ),
    rb"\x1f\x8b": "gzip: end its name with .gz, or unpack it",
    rb"\x28\xb5\x2f\xfd": "Zstandard: end its name with .zst, or unpack it",
    rb"BZh[1-9]1AY": "bzip2: unpack it",
    rb"\xfd7zXZ": "xz: unpack it",
    rb"PK\x03\x04": 'a zip archive or a spreadsheet: unpack it, or save the sheet as "CSV UTF-8"',
    rb"SQLite format 3\0": f"a SQLite database: {_EXPORT_ADVICE}",
    rb"(?s).{8}DUCK..\0\0": f"a DuckDB database: {_EXPORT_ADVICE}",
    rb"ARROW1\0": f"an Arrow or Feather file: {_EXPORT_ADVICE}",
    rb"Obj\x01": f"Avro: {_EXPORT_ADVICE}",
    rb"\{.*\}\r\{": "text whose lines end with CR alone: save it with LF or CRLF",
}
"""Magic bytes of files that no flag makes readable, each with advice. The library `filetype` knows
only half of these, and takes a CSV file whose first column is `SQLi_count` for a database."""
_STARTS_JSON = re.compile(r"\s*(\{|\[\s*[{\]])")
_STARTS_YAML = re.compile(r"(\s*#(?!TYPE ).*\n)*\s*(---|%YAML|- |[\w\"'./-]+:\s)")
_ENVELOPE_NAMES = re.compile(r"(?i)value|items|results?|data|records|rows|devices|hosts|hits|nodes")


@dataclass
class Sample:
    given: str
    files: list[InputFile]
    format: str | None = None
    """The `--format` that a run needs for these files, if any."""
    preset: PresetName | None = None
    records_at: Pointer | None = None
    records: list[dict[str, Any]] = field(default_factory=list)
    """The records, less duplicates. A top-level string that holds a JSON object is parsed."""
    sources: list[InputFile] = field(default_factory=list)
    """The file of each record."""
    keys: list[str] = field(default_factory=list)
    """The key of each record, if the records are the members of an object."""
    errors: list[RecordError] = field(default_factory=list)
    is_complete: bool = True
    tally: FeedTally = field(default_factory=FeedTally)

    @property
    def has_one_record_per_file(self) -> bool:
        return len({file.name for file in self.sources}) == len(self.records) and not self.keys


def take_sample(given: str, report: Location, scratch: Location) -> Sample:
    sample = _list_files(given, OwnFiles(report.real_path(), frozenset()), scratch)
    files = [sample.files[n] for n in even_starts(len(sample.files), _MAX_FILES)]
    ids = _detect_layout(sample, [file for file in files if file.format.is_text and file.size])
    preset = PRESETS[sample.preset] if sample.preset else None
    envelope = None if sample.records_at is None else Envelope(sample.records_at)
    if preset and not envelope:
        envelope = Envelope((preset.page,), is_optional=True) if preset.page else preset.envelope
    files = [
        replace(file, envelope=envelope) if file.format.has_envelopes else file for file in files
    ]
    slices = list(_choose_slices(files))
    seen: set[object] = set()
    sample.is_complete = len(files) == len(sample.files)
    for slice_ in slices:
        _read_slice(sample, slice_, WantedFields((), None, ids=ids), len(slices), seen)
    if not sample.records:
        why = "".join(f": {error.message}" for error in sample.errors[:1])
        raise UsageError(f"found no record in {Location.of(given)}{why}")
    return sample


def _list_files(given: str, own: OwnFiles, scratch: Location) -> Sample:
    """Finds the files as a run would, under the `--format` that their content asks for."""
    inputs = [parse_template(given, today()) or given]
    try:
        files, name = find_files(inputs, FileOptions(), own).files, None
    except UsageError:
        found = (
            one for one in walk(given, own.includes) if not one.is_hidden and may_need_format(one)
        )
        named = (to_input_file(one._replace(is_named=True), FileOptions()) for one in found)
        if not (first := next((file for file in named if file and file.size), None)):
            raise
        name = _detect_format(first) if first.is_format_assumed else first.format.name
        files = find_files(inputs, FileOptions(FORMATS[name]), own).files
        # A folder that needs `--format` may also hold files that are not data, like `hosts.ini`.
        files = [one for one in files if splitext(one.name)[1] != ".ini"] or files
    files = [
        copy_standard_input(file, scratch / "stdin") if file.is_piped else file for file in files
    ]
    if assumed := next((file for file in files if file.is_format_assumed and file.size), None):
        name = _detect_format(assumed)
        files = [
            replace(one, format=FORMATS[name]) if one.is_format_assumed else one for one in files
        ]
    return Sample(given, files, None if assumed and name == "jsonl" else name)


def _detect_format(file: InputFile) -> str:
    head = _read_head(file)
    if not (name := _sniff_format(head)):
        raise UsageError(f"{file.location} is no JSON, YAML, CSV or Parquet")
    return "jsonl" if name == "json" and _is_jsonl(head) else name


def _detect_layout(sample: Sample, text_files: Sequence[InputFile]) -> frozenset[str]:
    """Sets the sample's preset and envelope. Returns the id columns of its CSV files."""
    values, ids = [], set()
    for file in text_files[:_FILES_TO_SNIFF]:
        head, name = _read_head(file), file.format.name
        actual = _sniff_format(head)
        if name.startswith("json") and actual not in ("json", None) and not head.startswith("["):
            raise UsageError(f"{file.location} looks like {actual}: end its name with .{actual}")
        if name == "csv" and actual != "json":
            ids.add(_find_id_column(head, file))
        if name == "jsonl" and head.lstrip().startswith("["):
            sample.records_at = ()
        values += _parse_head(head, name)
    sample.preset = _detect_preset(values)
    if not sample.preset and all(file.doc_id is None for file in text_files):
        envelope = _find_envelope(values)
        sample.records_at = sample.records_at if envelope is None else envelope
        if envelope:
            lists = (_value_at(value, envelope) for value in values)
            inner = (one for each in lists if isinstance(each, list) for one in each)
            sample.preset = _detect_preset([one for one in inner if isinstance(one, dict)])
    return frozenset(ids)


def _value_at(value: Any, pointer: Pointer) -> Any:
    for key in pointer:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _choose_slices(files: Sequence[InputFile]) -> Iterator[Slice]:
    """Yields several slices of a large file, as an export may be sorted by model."""
    for file in files:
        starts = [0]
        if len(files) < _MAX_SLICES and file.weight > _MAX_BYTES and not file.envelope:
            with read_errors_as_transient(file):
                starts = file.format.slice_starts(file, _MAX_SLICES // len(files), 1)
        yield from (Slice(file, start or 0, stop) for start, stop in pairwise([*starts, None]))


def _read_slice(
    sample: Sample, slice_: Slice, wanted: WantedFields, slices: int, seen: set[object]
) -> None:
    file = slice_.file
    format_ = file.format.for_run(Layout(preset=sample.preset), sample.tally)
    records_left, bytes_left = MAX_RECORDS // slices, _MAX_BYTES // slices // file.format.effort
    for chunk in read_chunks(slice_, format_, wanted):
        for number, entry in chunk.entries:
            if min(records_left, bytes_left) <= 0:
                sample.is_complete = False
                return
            records_left -= 1
            if isinstance(entry, RecordError):
                sample.errors.append(entry)
                continue
            text, key = bytes(encode(entry)), chunk.keys.get(number)
            bytes_left -= len(text)
            # Equal records are no duplicates if each is the only record of its file.
            identity = (text, key, file.name if len(chunk.entries) == 1 else None)
            if identity not in seen and (record := _parse_object(text.decode())) is not None:
                seen.add(identity)
                sample.records.append({name: _parse_string(one) for name, one in record.items()})
                sample.sources.append(file)
                sample.keys += [] if key is None else [key]


def _parse_object(text: str) -> dict[str, Any] | None:
    with suppress(ValueError, RecursionError):
        return value if isinstance(value := _DECODER.decode(text), dict) else None
    return None


def _parse_string(value: Any) -> Any:
    inner = _parse_object(value) if isinstance(value, str) and value.startswith("{") else None
    return value if inner is None else inner


def _read_head(file: InputFile) -> str:
    """Returns the first text of a file. Refuses a file that no flag would make readable."""
    with read_errors_as_transient(file):
        head = b"".join(islice(read_blocks(Slice(file)), _BLOCKS_TO_SNIFF))
    for signature, advice in _SIGNATURES.items():
        if re.match(signature, head[:4096]):
            raise UsageError(f"{file.location} looks like {advice}")
    return head.removeprefix(BOM_UTF8).decode(errors="replace")


def _sniff_format(head: str) -> str | None:
    if head.startswith("PAR1"):
        return "parquet"
    if _STARTS_JSON.match(head):
        return "json"
    if _STARTS_YAML.match(head):
        return "yaml"
    return "csv" if len(_split_csv(head)[-1]) > 1 else None


def _is_jsonl(head: str) -> bool:
    with suppress(ValueError, RecursionError):
        first, *_ = head.lstrip().split("\n", 1)
        return isinstance(json.loads(first), dict)
    return False


def _split_csv(head: str) -> list[list[str]]:
    """Splits the first lines into cells, by the separator that gives most lines the same width."""

    def evenness(rows: list[list[str]]) -> int:
        return max(Counter(len(row) for row in rows if len(row) > 1).values(), default=0)

    lines = [line for line in head.splitlines()[:_LINES_TO_SNIFF] if line.strip()] or [""]
    tables = ([split_cells(line, separator) for line in lines] for separator in SEPARATORS[::-1])
    rows = max(tables, key=evenness)
    return [row for row in rows if len(row) > 1] or rows


def _find_id_column(head: str, file: InputFile) -> str:
    """Returns the likeliest id column, by which the reader finds the header of a CSV file."""
    rows = _split_csv(head)
    widest = max(rows, key=lambda row: sum(map(bool, row)))
    # The header is the widest row, or a row above it.
    named = (row for row in rows[: rows.index(widest) + 1] if any(map(rank_as_id, row)))
    header = max(named, key=lambda row: sum(map(bool, row)), default=widest)
    below = rows[rows.index(header) + 1 :]
    for column, name in enumerate(header):
        # A name that differs from the cells below it only in digits, as sn1 from sn2, is data.
        shapes = {re.sub("[0-9]+", "0", row[column]) for row in below if len(row) > column}
        is_data = re.sub("[0-9]+", "0", name) in shapes or is_number(name) or is_secret_text(name)
        if name and is_data:
            raise UsageError(f"{file.location} seems to have no header; add a row of names")
    return max(filter(None, header), key=rank_as_id, default="")


def _parse_head(head: str, format_name: str) -> list[Any]:
    """Parses the first objects in the head of a file. The last object may be cut short."""
    values: list[Any] = []
    if format_name == "yaml":
        with suppress(YamlError):
            lines = head.rpartition("\n")[0] if len(head) > _MAX_UNCUT_HEAD else head
            values = YamlText(lines, "1.2").documents()
    elif format_name in ("json", "jsonl"):
        decoder, rest = json.JSONDecoder(), head.lstrip()
        with suppress(ValueError, RecursionError):
            while rest and len(values) < _VALUES_TO_SNIFF:
                try:
                    value, end = decoder.raw_decode(rest)
                except ValueError:
                    value, end = from_json(rest, allow_partial=True), len(rest)
                values.append(value)
                rest = rest[end:].lstrip()
    flat = (one for value in values for one in (value if isinstance(value, list) else [value]))
    return [value for value in islice(flat, _VALUES_TO_SNIFF) if isinstance(value, dict)]


def _detect_preset(values: Sequence[dict[str, Any]]) -> PresetName | None:
    found = Counter(map(_preset_of, values)).most_common(1)
    return found[0][0] if found else None


def _preset_of(value: dict[str, Any]) -> PresetName | None:
    def has_a_side(holder: object) -> bool:
        return isinstance(holder, dict) and not holder.keys().isdisjoint(("desired", "reported"))

    page = value.get("things") or value.get("items")
    if page and isinstance(page, list) and isinstance(page[0], dict):
        return _preset_of(page[0])
    if value.get("kind") == "List" or ("kind" in value and isinstance(value.get("metadata"), dict)):
        return "kubernetes"
    if "thingId" in value and "features" in value:
        return "ditto"
    if has_a_side(value.get("properties")) or {"id", "authentication"} <= value.keys():
        return "azure-twin"
    current = value["current"] if isinstance(value.get("current"), dict) else value
    is_aws = has_a_side(current.get("state")) or {"thingName", "shadow"} <= value.keys()
    return "aws-shadow" if is_aws else None


def _find_envelope(values: Sequence[dict[str, Any]]) -> Pointer | None:
    """Returns the pointer to the records within `values`, or None if the values are the records.

    The records are the list, or the object of similar objects, that holds most of the text.
    """
    fields = Fields(values)
    if not values or all(find_sides(fields)):
        return None
    has_id = any(rank_as_id(at[0]) for at in fields.scalars if len(at) == 1)
    by_pointer: defaultdict[Pointer, list[Any]] = defaultdict(list)
    for value in values:
        for pointer, container in _find_containers(value, ()):
            by_pointer[pointer].append(container)
    size = len(str(values))
    # Lists of one element go last, as they may only wrap the records, like a play of Ansible.
    for pointer in sorted(by_pointer, key=lambda at: (sum(map(len, by_pointer[at])) < 2, len(at))):
        is_usual = bool(pointer and _ENVELOPE_NAMES.fullmatch(pointer[-1]))
        share = len(str(by_pointer[pointer])) / size
        is_the_bulk = share > 0.2 if is_usual and len(values) == 1 else share > 0.5 and not has_id
        if is_the_bulk and _are_records(by_pointer[pointer]):
            return pointer
    return None


def _find_containers(value: Any, pointer: Pointer) -> Iterator[tuple[Pointer, Any]]:
    """Yields the containers in which most children are objects, each with its pointer."""
    children = list(value.values() if isinstance(value, dict) else value)
    if 2 * sum(isinstance(child, dict) for child in children) > len(children):
        yield pointer, value
    only_element = [("0", children[0])] if len(children) == 1 else []
    members = value.items() if isinstance(value, dict) else only_element
    for key, child in islice(members, _MAX_MEMBERS) if len(pointer) < _MAX_ENVELOPE_DEPTH else ():
        if isinstance(child, dict | list):
            yield from _find_containers(child, (*pointer, key))


def _are_records(containers: Sequence[Any]) -> bool:
    """Whether the children are devices. One that recurs in each file, as `eth0` does, is not."""
    if all(isinstance(container, dict) for container in containers):
        keys = [key for container in containers for key in container]
        members = [one for each in containers for one in each.values() if isinstance(one, dict)]
        key_counts = Counter(key for member in members for key in member)
        shared = sum(n for n in key_counts.values() if 2 * n > len(members) and n > 1)
        return len(set(keys)) == len(keys) and 2 * shared > key_counts.total()
    fields = Fields([one for container in containers for one in container if isinstance(one, dict)])
    return len(containers) == 1 or any(
        rank_as_id(at[-1]) and fields.are_distinct([at]) for at in fields.scalars
    )
