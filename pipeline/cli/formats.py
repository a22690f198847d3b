"""Rows on stdout, as they come: a table, CSV or JSON."""

import csv
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from itertools import chain, islice
from typing import Any

from pipeline.base.escaping import no_formula, visible
from pipeline.base.json_text import to_json

Rows = Iterable[Sequence[Any]]

_ROWS_LAID_OUT = 200


def print_table(columns: Sequence[str], rows: Rows) -> None:
    """A terminal gets a short table wrapped to its width. Else each row is one line, to grep."""
    rows = iter(rows)
    first = list(islice(rows, _ROWS_LAID_OUT + 1))
    is_number = [any(_is_number(row[index]) for row in first) for index in range(len(columns))]
    header = [visible(name) for name in columns]
    cells = ([visible(_cell(value)) for value in row] for row in chain(first, rows))
    if sys.stdout.isatty() and len(first) <= _ROWS_LAID_OUT:
        _print_wrapped(header, is_number, cells)
    else:
        _print_lines(header, is_number, cells)


def print_csv(columns: Sequence[str], rows: Rows) -> None:
    shown: Callable[[str], str] = visible if sys.stdout.isatty() else str
    # With CRLF as its line end, the writer quotes a field that has either of the two.
    csv.writer(sys.stdout).writerows(
        [shown(_cell(value) if _is_number(value) else no_formula(_cell(value))) for value in row]
        for row in chain([columns], rows)
    )


def print_json(columns: Sequence[str], rows: Rows) -> None:
    uses: Counter[str] = Counter()
    keys = []
    for name in columns:
        keys.append(f"{name}_{uses[name]}" if uses[name] else name)
        uses[name] += 1
    separator = "["
    for row in rows:
        sys.stdout.write(separator + to_json(dict(zip(keys, row, strict=True))))
        separator = ",\n "
    print("[]" if separator == "[" else "]")


PRINTERS = {"table": print_table, "csv": print_csv, "json": print_json}


def _print_wrapped(header: list[str], is_number: list[bool], rows: Iterable[list[str]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name, right in zip(header, is_number, strict=True):
        table.add_column(Text(name), justify="right" if right else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    Console().print(table)


def _print_lines(header: list[str], is_number: list[bool], rows: Iterable[list[str]]) -> None:
    from rich.cells import cell_len

    first = list(islice(rows, _ROWS_LAID_OUT))
    widths = [min(max(map(cell_len, column)), 80) for column in zip(header, *first, strict=True)]
    for row in chain([header, ["-" * width for width in widths]], first, rows):
        padded = (
            (str.rjust if right else str.ljust)(cell, width - cell_len(cell) + len(cell))
            for cell, width, right in zip(row, widths, is_number, strict=True)
        )
        print("  ".join(padded).rstrip())


def _is_number(value: object) -> bool:
    return isinstance(value, int | float | Decimal) and not isinstance(value, bool)


def _cell(value: object) -> str:
    if value is None:
        return ""
    return to_json(value) if isinstance(value, bool | dict | list) else str(value)
