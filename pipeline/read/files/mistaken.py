"""Says what a file looks like when it is not JSON. This only words a message; it reads nothing."""

from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from typing import NamedTuple

from pipeline.read.files.formats.jsonl import JsonLines
from pipeline.read.files.text import read_blocks
from pipeline.read.files.units import InputFile, Slice


class Mistake(NamedTuple):
    looks_like: str
    fix: str
    format: str | None = None
    """The `--format` that would read it."""


_UTF_16 = (BOM_UTF16_LE, BOM_UTF16_BE, b"{\0", b"\0{", b"[\0", b"\0[")
_SIGNATURES = {
    _UTF_16: Mistake("UTF-16", "save it as UTF-8"),
    (b"\x1f\x8b",): Mistake("gzip", "end its name with .gz"),
    (b"\x28\xb5\x2f\xfd",): Mistake("Zstandard", "end its name with .zst"),
    (b"PAR1",): Mistake("Parquet", "end its name with .parquet", "parquet"),
    (b"PK\x03\x04",): Mistake("a zip archive or a spreadsheet", "export it as JSONL"),
}


def mistaken_format(file: InputFile) -> str | None:
    if not file.format.is_text:
        return None
    start = next(read_blocks(Slice(file)), b"")
    mistake = mistake_in(start, is_lines=isinstance(file.format, JsonLines))
    if mistake is None:
        return None
    fix = (
        f"give --format {mistake.format}"
        if mistake.format and file.is_format_assumed
        else mistake.fix
    )
    return f"{file.location} looks like {mistake.looks_like}: {fix}"


def mistake_in(start: bytes, *, is_lines: bool) -> Mistake | None:
    for signatures, mistake in _SIGNATURES.items():
        if start.startswith(signatures):
            return mistake
    first = start.removeprefix(BOM_UTF8).lstrip().partition(b"\n")[0].strip()
    if not first.startswith((b"{", b"[")):
        has_columns = any(separator in first for separator in b",;\t")
        return Mistake("CSV", "export it as JSONL or Parquet") if has_columns else None
    if b"}\r{" in first:
        return Mistake("text whose lines end with CR alone", "save it with LF or CRLF")
    if is_lines and (first.startswith(b"[") or first == b"{" or b"}{" in first):
        return Mistake("JSON that is not one record a line", "end its name with .json", "json")
    return None
