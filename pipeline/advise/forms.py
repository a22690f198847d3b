"""Tells from the start of a file what form it has: its format, its header, its envelope."""

import json
import re
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from pydantic_core import from_json

from pipeline.advise.fields import Fields, find_sides, is_number, rank_as_id
from pipeline.base.errors import UsageError
from pipeline.base.pointers import Pointer
from pipeline.base.yaml_text import YamlError, YamlText
from pipeline.read.files.formats.csv import SEPARATORS
from pipeline.read.files.formats.csv_rows import cells_in
from pipeline.read.files.text import read_blocks
from pipeline.read.files.units import InputFile, Slice, reading
from pipeline.read.layout import PresetName
from pipeline.secrets.defaults import is_secret_text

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
