"""CSV, as spreadsheets save it and as people type it: for records, and for the inventory."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from itertools import chain, compress, islice, repeat

import pyarrow as pa

from pipeline.base.arrays.columns import TEXT
from pipeline.base.errors import RecordError, UsageError
from pipeline.base.vocabulary import MAX_RECORD_BYTES
from pipeline.read.files.mistaken import binary_kind
from pipeline.read.files.streams import chunks_of
from pipeline.read.files.text import ENDS_INSIDE_A_RECORD, read_blocks
from pipeline.read.files.units import Chunk, Format, InputFile, Slice
from pipeline.read.layout import Layout
from pipeline.read.outcomes import FeedTally
from pipeline.read.records.addresses import Wanted
from pipeline.read.records.nesting import tree_of

Row = tuple[int, list[str]]
"""The line on which it starts, and its cells."""
OnOverfull = Callable[[int], None]
"""Takes the number of a row with a cell too many, which is else an error."""

_OVERFULL = RecordError("invalid_record", "the row has a cell in a column that has no name")
_SEPARATORS = ",;\t|"
_DECLARED = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
"""The first line by which Excel is told the separator."""
_TEXT_FORMULA = re.compile(r'="([^"]*)"')
"""How exports keep Excel from dropping the zeros of `007`."""
_TOTAL = re.compile(r"((grand )?totals?|sum):?|\([0-9]+ rows?\)", re.IGNORECASE)
"""How spreadsheets, and `psql`, start a last row that is no record."""
_LINES_LOOKED_AT, _ROWS_A_PIECE = 200, 128
_NOT_UTF_8 = 'it is not text in UTF-8; in Excel, save it as "CSV UTF-8"'


class Csv(Format):
    name = "csv"
    extensions = ("csv", "tsv")
    only_if_given = True
    effort = 4

    def __init__(self, tally: FeedTally | None = None) -> None:
        self._tally = tally or FeedTally()

    def for_run(self, layout: Layout, tally: FeedTally) -> "Csv":
        return Csv(tally)

    def read(self, slice_: Slice, wanted: Wanted) -> Iterator[Chunk]:
        overfull: set[int] = set()
        file, before = slice_.file, 0
        pieces = self._pieces(file, csv_rows(file, overfull.add, wanted.nest))
        for chunk in chunks_of(pieces, wanted, file.location.shown):
            entries = [
                (n, _OVERFULL if before + n in overfull else entry) for n, entry in chunk.entries
            ]
            yield chunk._replace(entries=entries)
            before += chunk.length

    def _pieces(self, file: InputFile, numbered: Iterator[Row]) -> Iterator[pa.RecordBatch]:
        rows = (cells for _, cells in numbered)
        try:
            names = last = next(rows)
            while some := list(islice(rows, _ROWS_A_PIECE)):
                columns = ([cell or None for cell in cells] for cells in zip(*some, strict=True))
                yield pa.record_batch([pa.array(cells, TEXT) for cells in columns], names)
                last = some[-1]
        except UsageError as error:
            raise UsageError(f"cannot read {file.location} as CSV: {error}") from None
        if last is not names and _TOTAL.fullmatch(next(filter(None, last), "")):
            self._tally.files_with_totals += [file.location.shown]


def csv_rows(
    file: InputFile, on_overfull: OnOverfull | None = None, nest: str | None = None
) -> Iterator[Row]:
    """Yields the names, then each row that is not blank. The errors do not name the file."""
    if kind := binary_kind(next(read_blocks(Slice(file)), b"")):
        raise UsageError(f"it looks like {kind.looks_like}: {kind.fix}")
    try:
        with file.location.open() as stream:
            content = pa.CompressedInputStream(stream, file.codec) if file.codec else stream
            with io.TextIOWrapper(content, "utf-8-sig", newline="") as text:
                yield from _named(_rows(text, is_piped=file.is_piped), on_overfull, nest)
    except UnicodeDecodeError:
        raise UsageError(_NOT_UTF_8) from None


def _require_distinct(names: list[str], line: int, nest: str | None) -> None:
    """Its errors give the columns' numbers, as a file with no header has values for names."""
    numbers: dict[str, int] = {}
    for number, name in enumerate(names, start=1):
        if name and numbers.setdefault(name, number) != number:
            raise UsageError(
                f"columns {numbers[name]} and {number} have the same name; is line {line} a header?"
            )
    try:
        if nest:
            tree_of(numbers, nest, lambda name: f"column {numbers[name]}")
    except RecordError as fault:
        raise UsageError(f"{fault.message}; is line {line} a header?") from None


def _named(rows: Iterator[Row], on_overfull: OnOverfull | None, nest: str | None) -> Iterator[Row]:
    """Keeps the columns that have a name. The others have to be empty."""
    header_line, header = next(rows, (0, []))
    names = [name.strip() for name in header]
    _require_distinct(names, header_line, nest)
    yield header_line, list(filter(None, names))
    unnamed = [not name for name in names]
    # Files that were put end to end have the header again.
    below = (row for row in rows if row[1] != header)
    for number, (line, cells) in enumerate(below, start=1):
        if any(cells[len(names) :]) or any(compress(cells, unnamed)):
            # In the first row, the fault is more likely the header's.
            if on_overfull is None or number == 1:
                raise UsageError(
                    f"line {line} has a cell in a column that line {header_line} gives no name."
                    " Remove any title above the names, put a cell that holds the separator in"
                    " quotes, and in pandas give index=False"
                )
            on_overfull(number)
        yield line, list(compress(chain(cells, repeat("")), names))


def _rows(text: Iterator[str], *, is_piped: bool) -> Iterator[Row]:
    head = list(islice(text, _LINES_LOOKED_AT))
    if "\0" in "".join(head):
        raise UsageError(_NOT_UTF_8)
    if "".join(head).lstrip().startswith(("{", "[", "- ", "---")):
        raise UsageError("it is no CSV; for JSON, end its name with .jsonl or .json")
    if declared := _DECLARED.fullmatch("".join(head[:1])):
        head[0] = "\n"
    separator = declared[1] if declared else _separator(head)
    padding, start, last_line, width = _padding(separator), 1, "", 0

    def tidied() -> Iterator[str]:
        nonlocal last_line
        for number, last_line in enumerate(chain(head, text), start=1):
            # A row goes on in the next line only within quotes.
            if number == start:
                yield padding.sub(r"\1", last_line.removeprefix("\ufeff"))
            else:
                yield padding.sub(r"\1", f'"{last_line}')[1:]
        last_line = ""

    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
    reader = csv.reader(tidied(), delimiter=separator, strict=True)
    try:
        for cells in reader:
            if is_piped and len(cells) < width and not last_line.endswith(("\n", "\r")):
                raise OSError(ENDS_INSIDE_A_RECORD)
            if any(cells):
                width = width or len(cells)
                yield start, list(map(_without_formula, cells)) if "=" in "".join(cells) else cells
            start = reader.line_num + 1
    except csv.Error as error:
        if is_piped and not last_line:
            raise OSError(ENDS_INSIDE_A_RECORD) from None
        raise UsageError(f"a quote from line {start} on has no partner ({error})") from None


def _padding(separator: str) -> re.Pattern[str]:
    r"""Matches the white space around cells. What is in quotes, group 1, is to stay as it is.

    >>> _padding(",").sub(r"\1", ' a b , " c, d " ,5" ,e \n')
    'a b," c, d ",5",e\n'
    """
    cut = re.escape(separator)
    blank, in_quotes = rf"[^\S{cut}\r\n]", r'("(?:[^"]++|"")*+(?:"|\Z))'
    at_the_start = rf"(?<![^{cut}])(?:{blank}*+{in_quotes}|{blank}++)"
    return re.compile(rf"{at_the_start}|(?<!{blank}){blank}++(?![^{cut}\r\n])")


def _without_formula(cell: str) -> str:
    return formula[1] if (formula := _TEXT_FORMULA.fullmatch(cell)) else cell


def _separator(head: list[str]) -> str:
    r"""Takes that of the header. Of several there, only one may part all the lines alike.

    >>> _separator(["id;site, hall;model\n", "7;Oslo;PX-100\n"])
    ';'
    """
    unquoted = re.sub(r'"[^"]*"', "x", "".join(head)).splitlines()
    lines = [line for line in unquoted if line.strip(_SEPARATORS + " ")]
    # A first line with none may be a title, which the separator of the others then shows up.
    first = next(
        (line for line in lines if any(separator in line for separator in _SEPARATORS)), ","
    )
    found = [separator for separator in _SEPARATORS if separator in first]
    if len(found) > 1:
        found = [
            separator for separator in found if len({line.count(separator) for line in lines}) == 1
        ]
    if len(found) != 1:
        raise UsageError("its separator is not clear; say it in a first line such as sep=;")
    return found[0]
