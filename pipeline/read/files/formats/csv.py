"""An inventory in CSV, as spreadsheets save it and as people type it."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import BinaryIO

from pipeline.base.errors import UsageError

Row = tuple[int, dict[str, str]]
"""A line's number, and its cells by their column."""

_SEPARATORS = ",;\t|"
_DECLARED = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
"""The first line by which Excel is told the separator."""
_TEXT_FORMULA = re.compile(r'="(.*)"')
"""How exports keep Excel from dropping the zeros of `007`."""
_LINES_LOOKED_AT = 200
_NOT_UTF_8 = 'it is not text in UTF-8; in Excel, save it as "CSV UTF-8"'


def csv_rows(stream: BinaryIO) -> Iterator[Row]:
    try:
        with io.TextIOWrapper(stream, "utf-8-sig", newline="") as text:
            yield from _rows(text)
    except UnicodeDecodeError:
        raise UsageError(_NOT_UTF_8) from None


def _rows(text: Iterator[str]) -> Iterator[Row]:
    head = list(islice(text, _LINES_LOOKED_AT))
    if "\0" in "".join(head):
        raise UsageError(_NOT_UTF_8)
    if "".join(head).lstrip().startswith(("{", "[", "- ", "---")):
        raise UsageError("it is no CSV; for JSON, end its name with .jsonl or .json")
    if declared := _DECLARED.fullmatch("".join(head[:1])):
        head[0] = "\n"
    lines = _cells(chain(head, text), declared[1] if declared else _separator(head))
    header_line, names = next(lines, (0, []))
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise UsageError(f"two columns are named {repeated[0]!r}")
    for line, cells in lines:
        row = dict(zip(names, chain(cells, [""] * len(names)), strict=False))
        if any(cells[len(names) :]) or any(c for n, c in zip(names, cells, strict=False) if not n):
            raise UsageError(
                f"line {line} has a cell in a column that line {header_line} gives no name. Remove"
                " any title above the names, and put a cell that holds the separator in quotes"
            )
        row.pop("", None)
        yield line, row


def _cells(lines: Iterator[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    """Yields the rows that are not blank, with no white space around their cells."""
    # The reader refuses white space after a closing quote, which people type to line up columns.
    quoted = re.compile(rf'("(?:[^"]|"")*+")(?:[ \t]*?(?=[{re.escape(separator)}\r\n]|$))?')
    lines = (quoted.sub(r"\1", line) for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            if any(cells := list(map(_text_of, cells))):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise UsageError(f"a quote from line {line} on has no partner ({error})") from None


def _text_of(cell: str) -> str:
    formula = cell.startswith("=") and _TEXT_FORMULA.fullmatch(cell)
    return formula[1] if formula else cell.strip()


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
        found = [one for one in found if len({line.count(one) for line in lines}) == 1]
    if len(found) != 1:
        raise UsageError("its separator is not clear; say it in a first line such as sep=;")
    return found[0]
