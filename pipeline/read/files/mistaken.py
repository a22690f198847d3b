"""Says what a file looks like when it is not JSON. This only words a message; it reads nothing."""

import re
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from typing import NamedTuple

from pipeline.read.files.text import read_blocks
from pipeline.read.files.units import InputFile, Slice


class Mistake(NamedTuple):
    looks_like: str
    fix: str
    format: str | None = None
    """The `--format` that would read it."""


_UTF_16 = b"|".join([BOM_UTF16_LE, BOM_UTF16_BE, rb"[{\[]\0", rb"\0[{\[]"])
_EXPORT = "export its records as JSONL or Parquet, or pipe them into -"
_SIGNATURES = {
    _UTF_16: Mistake("UTF-16", 'save it as UTF-8 (in Excel, as "CSV UTF-8")'),
    rb"\x1f\x8b": Mistake("gzip", "end its name with .gz, or unpack it"),
    rb"\x28\xb5\x2f\xfd": Mistake("Zstandard", "end its name with .zst, or unpack it"),
    rb"BZh[1-9]1AY": Mistake("bzip2", "unpack it"),
    rb"\xfd7zXZ": Mistake("xz", "unpack it"),
    rb"PAR1\x15": Mistake("Parquet", "end its name with .parquet", "parquet"),
    rb"PK\x03\x04": Mistake(
        "a zip archive or a spreadsheet", 'unpack it, or save the sheet as "CSV UTF-8"'
    ),
    rb"SQLite format 3\0": Mistake("a SQLite database", _EXPORT),
    rb"(?s).{8}DUCK..\0\0": Mistake("a DuckDB database", _EXPORT),
    rb"ARROW1\0": Mistake("an Arrow or Feather file", _EXPORT),
    rb"Obj\x01": Mistake("Avro", _EXPORT),
}
_CSV = Mistake("CSV", "end its name with .csv, and give --format csv", "csv")
_COLUMN_NAME = rb'(?:"[^"]+"|[A-Za-z_][\w./-]*)'
_HEADER = re.compile(rb"%b([,;\t|]) ?%b(?:\1 ?%b)*" % ((_COLUMN_NAME,) * 3))


def mistaken_format(file: InputFile) -> str | None:
    if not file.format.is_text:
        return None
    start = next(read_blocks(Slice(file)), b"")
    mistake = mistake_in(start, is_lines=file.format.name == "jsonl")
    if file.name.lower().endswith((".csv", ".tsv")) and not start.startswith((b"{", b"[")):
        mistake = mistake or _CSV
    if mistake is None or mistake.format == file.format.name:
        return None
    fix = (
        f"give --format {mistake.format}"
        if mistake.format and (file.is_format_assumed or file.is_piped)
        else mistake.fix
    )
    return f"{file.location} looks like {mistake.looks_like}: {fix}"


def binary_kind(start: bytes) -> Mistake | None:
    return next((kind for mark, kind in _SIGNATURES.items() if re.match(mark, start)), None)


def mistake_in(start: bytes, *, is_lines: bool) -> Mistake | None:
    if kind := binary_kind(start):
        return kind
    first = start.removeprefix(BOM_UTF8).lstrip().partition(b"\n")[0].strip()
    if _HEADER.fullmatch(first):
        return _CSV
    if not first.startswith((b"{", b"[")):
        return None
    if b"}\r{" in first:
        return Mistake("text whose lines end with CR alone", "save it with LF or CRLF")
    if is_lines and (first.startswith(b"[") or first == b"{" or b"}{" in first):
        return Mistake("JSON that is not one record a line", "end its name with .json", "json")
    return None
