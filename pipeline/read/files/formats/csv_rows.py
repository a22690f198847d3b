"""Cuts the lines of a CSV file into rows and cells, once its separator is known."""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress

from pipeline.base.errors import UsageError
from pipeline.base.vocabulary import MAX_RECORD_BYTES
from pipeline.read.files.text import ENDS_INSIDE_A_RECORD

Row = tuple[int, list[str]]
"""The line on which it starts, and its cells."""

OVERSIZE = ["a row over the limit"]
"""Stands for the cells of such a row, which are never held."""
_TEXT_FORMULA = re.compile(r'="([^"]*)"')
"""How exports keep Excel from dropping the zeros of `007`."""
_LINE_ENDS = ("\n", "\r")


def cells_in(line: str, separator: str) -> list[str]:
    """Takes one line by itself, which may be a title with a stray quote."""
    with suppress(csv.Error):
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
        return [_without_formula(cell.strip()) for cell in cells]
    return []


def rows_in(lines: Iterator[str], separator: str, *, is_piped: bool) -> Iterator[Row]:
    padding, width = _padding(separator), 0
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
    for start, text in _row_texts(lines, separator, is_piped=is_piped):
        if text is None:
            yield start, OVERSIZE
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

    Python's reader cannot pass over a row: it would hold all of it, or give up on the file.

    >>> list(_row_texts(iter(['a,"b\n', 'c""d"\n', '5",e']), ",", is_piped=False))
    [(1, 'a,"b\nc""d"\n'), (3, '5",e')]
    """
    well_formed = _well_formed(separator).fullmatch
    start, number, size, parts = 1, 1, 0, []
    # Put before the next line, it makes that line start in the state in which the last one ended.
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


def _well_formed(separator: str) -> re.Pattern[str]:
    """Matches a line of cells. The group `open` is a quote whose cell goes on in the next line."""
    cut = re.escape(separator)
    blanks, quoted = rf"[^\S{cut}\r\n]*+", '(?:[^"]++|"")*+'
    cell = rf'{blanks}(?:"{quoted}"{blanks}|(?!")[^{cut}\r\n]*+)'
    return re.compile(rf'(?:{cell}{cut})*+(?:{cell}[\r\n]*|{blanks}(?P<open>"){quoted})')


def _padding(separator: str) -> re.Pattern[str]:
    r"""Matches the white space around cells. What is in quotes, group 1, is to stay as it is.

    >>> _padding(",").sub(r"\1", ' a b , " c, d " ,5" ,e \n')
    'a b," c, d ",5",e\n'
    """
    cut = re.escape(separator)
    blank, in_quotes = rf"[^\S{cut}\r\n]", r'("(?:[^"]++|"")*+")'
    at_the_start = rf"(?<![^{cut}])(?:{blank}*+{in_quotes}|{blank}++)"
    return re.compile(rf"{at_the_start}|(?<!{blank}){blank}++(?![^{cut}\r\n])")


def _without_formula(cell: str) -> str:
    return formula[1] if (formula := _TEXT_FORMULA.fullmatch(cell)) else cell
