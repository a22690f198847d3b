"""Reads CSV as spreadsheets save it and as people type it, for records and for the inventory."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, compress, islice, repeat

import pyarrow as pa

from pipeline.engine.columns import TEXT
from pipeline.read.files.streams import to_chunks
from pipeline.read.files.units import (
    ENDS_INSIDE_A_RECORD,
    TOO_LARGE,
    Chunk,
    Format,
    InputFile,
    Slice,
)
from pipeline.read.layout import Layout
from pipeline.read.outcomes import FeedTally
from pipeline.read.records.addresses import WantedFields
from pipeline.read.records.flat import CsvColumns, nest_names
from pipeline.support.errors import RecordError, UsageError
from pipeline.syntax.values import MAX_RECORD_BYTES

_Row = tuple[int, list[str]]
"""The number of the line on which a row starts, and the row's cells."""

SEPARATORS = ",;\t|"
_OVERSIZE = ["a row over the limit"]
"""Stands for the cells of a row that is too large, which are never held in memory."""
_TEXT_FORMULA = re.compile(r'="([^"]*)"')
"""How exports keep Excel from dropping the zeros of `007`."""
_LINE_ENDS = ("\n", "\r")
_NO_SEPARATOR = "\x01"
"""The separator for a file of one column, as Python's reader needs some character."""
_EXTRA_CELL = RecordError("invalid_record", "the row has a cell in a column that has no name")
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
"""The first line by which Excel is told the separator."""
_TOTAL = re.compile(r"(grand )?totals?:?|\([0-9]+ rows?( affected)?\)", re.IGNORECASE)
"""How spreadsheets, and SQL shells, start a last row that is no record."""
_POWERSHELL_TYPE_LINE = "#TYPE "
_HEAD_LINES, _ROWS_PER_BATCH, _MAX_NOTES = 200, 128, 10
_NOT_UTF_8 = 'it is not text in UTF-8; in Excel, save it as "CSV UTF-8"'


class Csv(Format):
    name = "csv"
    extensions = ("csv", "tsv")
    needs_format_flag = True
    effort = 4

    def __init__(self, tally: FeedTally | None = None) -> None:
        self._tally = tally or FeedTally()

    def for_run(self, layout: Layout, tally: FeedTally) -> "Csv":
        return Csv(tally)

    def columns(self, file: InputFile, wanted: WantedFields) -> CsvColumns:
        table = CsvTable(file, wanted.ids)
        with _naming_the_file(file):
            _, names = next(table.rows())
        return CsvColumns(names, decimal_marks=".," if table.separator == ";" else ".")

    def read(self, slice_: Slice, wanted: WantedFields) -> Iterator[Chunk]:
        errors: dict[int, RecordError] = {}
        file, before = slice_.file, 0
        table = CsvTable(file, wanted.ids)
        batches = _to_batches(file, table.rows(errors, wanted.nest))
        # Cells get their types later, in JSON.
        for chunk in to_chunks(batches, wanted, file.location.shown, keep_in_arrow=not wanted.nest):
            entries = [(n, errors.get(before + n, entry)) for n, entry in chunk.entries]
            yield chunk._replace(entries=entries)
            before += chunk.length
        self._tally.rows_left_out += table.left_out


@contextmanager
def _naming_the_file(file: InputFile) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"cannot read {file.location} as CSV: {error}") from None


def _to_batches(file: InputFile, numbered_rows: Iterator[_Row]) -> Iterator[pa.RecordBatch]:
    rows = (cells for _, cells in numbered_rows)
    with _naming_the_file(file):
        names = next(rows)
        while batch := list(islice(rows, _ROWS_PER_BATCH)):
            columns = ([cell or None for cell in cells] for cells in zip(*batch, strict=True))
            yield pa.record_batch([pa.array(cells, TEXT) for cells in columns], names)


class CsvTable:
    """The table in a file. `ids` are the names of the id's columns. Errors do not name the file."""

    def __init__(self, file: InputFile, ids: Collection[str]) -> None:
        self._file, self._ids = file, {name.casefold() for name in ids}
        self.separator: str | None = None
        """The separator, which is known once `rows` has yielded the names."""
        self.left_out: list[str] = []
        """A description of each row that is not a record."""

    def rows(
        self, errors: dict[int, RecordError] | None = None, nest: str | None = None
    ) -> Iterator[_Row]:
        """Yields the columns' names, then each record. Columns with no name have to be empty.

        A record that is too large, or has a cell too many, goes into `errors` by its number.
        Without `errors`, such a record raises a `UsageError`.
        """
        with _open_lines(self._file) as text:
            head = []
            for line_text in islice(text, _HEAD_LINES):
                head.append(line_text)
                if len(line_text) > MAX_RECORD_BYTES:
                    break
            if "\0" in "".join(head):
                raise UsageError(_NOT_UTF_8)
            above, self.separator = _find_header(head, self._ids)
            lines = chain(repeat("\n", above), head[above:], text)
            rows = _parse_rows(lines, self.separator, is_piped=self._file.is_piped)
            header_line, header = next(rows, (0, []))
            if header is _OVERSIZE:
                raise UsageError(f"line {header_line}: {TOO_LARGE.message}")
            names = [name.strip() for name in header]
            _require_distinct(names, header_line, nest)
            yield header_line, list(filter(None, names))
            unnamed = [not name for name in names]
            for number, (line, cells) in enumerate(self._records(header, rows), start=1):
                if cells is _OVERSIZE:
                    if errors is None:
                        raise UsageError(f"line {line}: {TOO_LARGE.message}")
                    errors[number] = TOO_LARGE
                elif any(cells[len(names) :]) or any(compress(cells, unnamed)):
                    # In the first row, the mistake is more likely the header's.
                    if errors is None or number == 1:
                        raise UsageError(
                            f"line {line} has a cell in a column that line {header_line} gives no"
                            " name. Name the id's column so that any title above the names is"
                            " passed over, put a cell that holds the separator in quotes, and in"
                            " pandas give index=False"
                        )
                    errors[number] = _EXTRA_CELL
                yield line, list(compress(chain(cells, repeat("")), names))

    def _records(self, header: list[str], below: Iterator[_Row]) -> Iterator[_Row]:
        """Yields the rows below the header, less a first row of units and a last one of totals."""
        is_id = [name.strip().casefold() in self._ids for name in header]
        # Files that were put end to end have the header again.
        rows = (
            row
            for row in below
            if row[1] != header and not row[1][0].startswith(_POWERSHELL_TYPE_LINE)
        )
        footer: list[_Row] = []
        for number, (line, cells) in enumerate(rows):
            # SQL shells draw a line under the header.
            may_be_units = not number and any(is_id) and cells is not _OVERSIZE
            if may_be_units and not "".join(compress(cells, is_id)).strip("-"):
                self.left_out.append(f"{self._file.location}:{line}, under the header with no id")
                continue
            is_a_note = len(header) > 1 and not any(cells[1:]) and 0 < len(footer) < _MAX_NOTES
            if footer and not is_a_note:
                yield from footer
                footer = []
            id_cells_first = chain(compress(cells, is_id), cells)
            if is_a_note or _TOTAL.fullmatch(next(filter(None, id_cells_first))):
                footer.append((line, cells))
            else:
                yield line, cells
        if footer:
            notes = " and the notes below it" if footer[1:] else ""
            self.left_out.append(f"{self._file.location}:{footer[0][0]}, a total{notes}")


@contextmanager
def _open_lines(file: InputFile) -> Iterator[Iterator[str]]:
    """Gives a file's lines. A line that is over a record's size limit comes in pieces."""
    try:
        with file.location.open() as stream:
            content = pa.CompressedInputStream(stream, file.codec) if file.codec else stream
            with io.TextIOWrapper(content, "utf-8-sig", newline="") as text:
                yield iter(partial(text.readline, MAX_RECORD_BYTES + 1), "")
    except UnicodeDecodeError:
        raise UsageError(_NOT_UTF_8) from None


def _find_header(head: list[str], ids: set[str]) -> tuple[int, str]:
    r"""Returns how many lines stand above the header, and the separator.

    >>> _find_header(["Chargers, March\n", "Serial;Amps\n", "7;16\n"], {"serial"})
    (1, ';')
    """
    declared = _SEPARATOR_LINE.fullmatch("".join(head[:1]))
    separators = declared[1] if declared else SEPARATORS
    # A title may equal the id's name, so a line of one cell is the header only as a last resort.
    for choices, min_cells in ((separators, 2), (_NO_SEPARATOR, 1)):
        for number, line in enumerate(head):
            for separator in choices:
                cells = split_cells(line, separator)
                if len(cells) >= min_cells and not ids.isdisjoint(map(str.casefold, cells)):
                    return number, separator
    if "".join(head).lstrip().startswith(("{", "[", "- ", "---")):
        raise UsageError("it is no CSV; for JSON, end its name with .jsonl or .json")
    above = bool(declared) or "".join(head[:1]).startswith(_POWERSHELL_TYPE_LINE)
    return above, declared[1] if declared else _detect_separator(head[above:])


def _require_distinct(names: list[str], line: int, nest: str | None) -> None:
    """Refuses clashing names. The errors give column numbers, as the names may be values."""
    numbers: dict[str, int] = {}
    for number, name in enumerate(names, start=1):
        if name and numbers.setdefault(name, number) != number:
            raise UsageError(
                f"columns {numbers[name]} and {number} have the same name; is line {line} a header?"
            )
    try:
        if nest:
            nest_names(numbers, nest, lambda name: f"column {numbers[name]}")
    except RecordError as error:
        raise UsageError(f"{error.message}; is line {line} a header?") from None


def _detect_separator(head: list[str]) -> str:
    r"""Returns the header's separator: of several, the one that splits all the lines alike.

    >>> _detect_separator(["id;site, hall;model\n", "7;Oslo;PX-100\n"])
    ';'
    """
    unquoted = re.sub(r'"[^"]*"', "x", "".join(head)).splitlines()
    first, *others = [line for line in unquoted if line.strip(SEPARATORS + " ")] or [""]
    if not (found := [separator for separator in SEPARATORS if separator in first]):
        # If all other lines have a separator, this is a title, refused later. Ids may have a |.
        common = (one for one in SEPARATORS[:-1] if all(one in line for line in others))
        return next(common, _NO_SEPARATOR) if len(others) > 1 else _NO_SEPARATOR
    lines = [first, *others]
    if len(found) > 1:
        found = [one for one in found if len({line.count(one) for line in lines}) == 1]
    if len(found) != 1:
        raise UsageError("its separator is not clear; say it in a first line such as sep=;")
    return found[0]


def split_cells(line: str, separator: str) -> list[str]:
    """Splits one line into cells. Any line is taken, even a title with a stray quote."""
    with suppress(csv.Error):
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
        return [_without_formula(cell.strip()) for cell in cells]
    return []


def _parse_rows(lines: Iterator[str], separator: str, *, is_piped: bool) -> Iterator[_Row]:
    padding, width = _padding_pattern(separator), 0
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
    for start, text in _row_texts(lines, separator, is_piped=is_piped):
        if text is None:
            yield start, _OVERSIZE
            continue
        cells = next(csv.reader([padding.sub(r"\1", text)], delimiter=separator), [])
        if is_piped and len(cells) < width and not text.endswith(_LINE_ENDS):
            raise OSError(ENDS_INSIDE_A_RECORD)
        if any(cells):
            width = width or len(cells)
            yield start, list(map(_without_formula, cells)) if "=" in text else cells


def _row_texts(
    lines: Iterator[str], separator: str, *, is_piped: bool
) -> Iterator[tuple[int, str | None]]:
    r"""Yields each row with the number of its first line. A row over the limit is None.

    Python's reader cannot skip a row: it would hold all of it, or give up on the file.

    >>> list(_row_texts(iter(['a,"b\n', 'c""d"\n', '5",e']), ",", is_piped=False))
    [(1, 'a,"b\nc""d"\n'), (3, '5",e')]
    """
    well_formed = _line_pattern(separator).fullmatch
    start, number, size, parts = 1, 1, 0, []
    # A prefix for the next line, which restores the state in which the last line ended.
    carried = ""
    for line in lines:
        line = line if size else line.removeprefix("\ufeff")
        size += len(line)
        if size <= MAX_RECORD_BYTES:
            parts.append(line)
        number += (has_ended := line.endswith(_LINE_ENDS))
        is_in_quotes = False
        if carried or '"' in line:
            if not (found := well_formed(carried + line)):
                raise _stray_quote(start)
            is_in_quotes = bool(found["open"])
        if is_in_quotes or not has_ended:
            carried = '"' if is_in_quotes else line[-1:].replace('"', '""')
        else:
            yield start, "".join(parts) if size <= MAX_RECORD_BYTES else None
            start, size, parts, carried = number, 0, [], ""
    if carried == '"':
        raise OSError(ENDS_INSIDE_A_RECORD) if is_piped else _stray_quote(start)
    if size:
        yield start, "".join(parts) if size <= MAX_RECORD_BYTES else None


def _stray_quote(line: int) -> UsageError:
    return UsageError(f"a quote from line {line} on has no partner")


def _line_pattern(separator: str) -> re.Pattern[str]:
    """Matches a line of cells. The group `open` is a quote whose cell goes on in the next line."""
    escaped = re.escape(separator)
    blanks, quoted = rf"[^\S{escaped}\r\n]*+", '(?:[^"]++|"")*+'
    cell = rf'{blanks}(?:"{quoted}"{blanks}|(?!")[^{escaped}\r\n]*+)'
    return re.compile(rf'(?:{cell}{escaped})*+(?:{cell}[\r\n]*|{blanks}(?P<open>"){quoted})')


def _padding_pattern(separator: str) -> re.Pattern[str]:
    r"""Matches the white space around cells. What is in quotes, group 1, is to stay as it is.

    >>> _padding_pattern(",").sub(r"\1", ' a b , " c, d " ,5" ,e \n')
    'a b," c, d ",5",e\n'
    """
    escaped = re.escape(separator)
    blank, in_quotes = rf"[^\S{escaped}\r\n]", r'("(?:[^"]++|"")*+")'
    at_the_start = rf"(?<![^{escaped}])(?:{blank}*+{in_quotes}|{blank}++)"
    return re.compile(rf"{at_the_start}|(?<!{blank}){blank}++(?![^{escaped}\r\n])")


def _without_formula(cell: str) -> str:
    return formula[1] if (formula := _TEXT_FORMULA.fullmatch(cell)) else cell
