"""Says what a file looks like when it is not JSONL. This only words a message; it reads nothing."""

from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE

from pipeline.read.files.finding import InputFile
from pipeline.read.files.jsonl import read_blocks
from pipeline.read.files.slices import Slice

_SIGNATURES = {
    (BOM_UTF16_LE, BOM_UTF16_BE, b"{\0", b"\0{", b"[\0", b"\0["): "UTF-16: save it as UTF-8",
    (b"\x1f\x8b",): "gzip: end its name with .gz",
    (b"\x28\xb5\x2f\xfd",): "Zstandard: end its name with .zst",
    (b"PAR1",): "Parquet: end its name with .parquet",
    (b"PK\x03\x04",): "a zip archive or a spreadsheet: export it as JSONL",
}


def mistaken_format(file: InputFile) -> str | None:
    if file.format == "parquet":
        return None
    kind = looks_like(next(read_blocks(Slice(file)), b""), is_lines=file.format == "lines")
    return kind and f"{file.location} looks like {kind}"


def looks_like(start: bytes, *, is_lines: bool) -> str | None:
    for signatures, advice in _SIGNATURES.items():
        if start.startswith(signatures):
            return advice
    first = start.removeprefix(BOM_UTF8).lstrip().partition(b"\n")[0].strip()
    if not first.startswith((b"{", b"[")):
        has_columns = any(separator in first for separator in b",;\t")
        return "CSV: export it as JSONL or Parquet" if has_columns else None
    if b"}\r{" in first:
        return "text whose lines end with CR alone: save it with LF or CRLF"
    if is_lines and (first.startswith(b"[") or first == b"{"):
        return "JSON that is not one record a line: end its name with .json"
    return None
