"""A command's terminal: messages and progress on stderr, and rows on stdout."""

import csv
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from enum import IntEnum
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from pipeline.job.summary import DryRunSummary, Summary
from pipeline.support.formatting import escape_controls, escape_formula, format_count
from pipeline.syntax.json_text import to_json

if TYPE_CHECKING:
    from pipeline.support.workers import Progress

_SECONDS_BETWEEN_PROGRESS_LINES = 30
_MAX_WARNINGS = 20
_MAX_PATHS = 15


class Exit(IntEnum):
    DONE = 0
    RETRY = 1
    USAGE = 2
    DOES_NOT_CONFORM = 3


def say(message: str) -> None:
    """Prints to stderr. Later lines are indented, so a device's text cannot pose as a message."""
    first, *rest = map(escape_controls, message.split("\n"))
    indented = (line if line.startswith("  ") else f"  {line}" for line in rest)
    print(first, *indented, sep="\n", file=sys.stderr)


def warn(warning: str) -> None:
    say(f"warning: {escape_controls(warning)}")


def warn_all(warnings: Sequence[str]) -> None:
    for warning in warnings[:_MAX_WARNINGS]:
        warn(warning)
    if len(warnings) > _MAX_WARNINGS:
        warn(f"and {len(warnings) - _MAX_WARNINGS:,} more")


def say_summary(summary: Summary) -> None:
    warn_all(summary.warnings)
    done = "Dry run, nothing published to" if isinstance(summary, DryRunSummary) else "Published"
    say(f"{done} {summary.report} in {summary.seconds:.1f} s")
    say(f"  devices      {summary.in_words()}")
    if summary.left_out:
        say(f"  left out     {format_count(summary.left_out, 'live object')} with no manifest")
    statuses = ", ".join(f"{count:,} {status}" for status, count in summary.leaves.items() if count)
    say(f"  leaves       {statuses}")
    if summary.waived:
        say(f"  waived       {summary.waived:,} of those leaves")
    say(f"  rejects      {summary.rejects:,} of {summary.records:,} records")
    for rank, worst in enumerate(summary.worst_paths):
        heading = "" if rank else "worst paths"
        say(f"  {heading:12} {escape_controls(worst.path)} ({worst.deviations:,})")
    if summary.replaces:
        say(f"  replaces     the run {summary.replaces[-1]} of this date")


def say_dry_run_changes(summary: DryRunSummary) -> None:
    day = summary.compared_with
    say(f"Against the published run of {day}" if day else "Against a report with no run yet")
    for verb, counts in {"go": summary.hidden, "come": summary.revealed}.items():
        say(f"  {format_count(sum(counts.values()), 'deviation')} would {verb}")
        for path, count in islice(counts.items(), _MAX_PATHS):
            say(f"  {count:11,}  {escape_controls(path)}")
        if (more := len(counts) - _MAX_PATHS) > 0:
            say(f"  {'':11}  and {format_count(more, 'more path')}, which --json lists")


@contextmanager
def show_progress() -> Iterator["Progress"]:
    """Shows a bar on a terminal. Under cron, prints a line as a stage starts and now and again."""
    if not sys.stderr.isatty():
        yield _ProgressLines()
        return
    from rich.console import Console
    from rich.progress import Progress as Bars

    with Bars(console=Console(stderr=True), transient=True, redirect_stdout=False) as bars:
        bar = bars.add_task("starting", total=None)
        yield lambda stage, done, total: bars.update(
            bar, description=stage, completed=done, total=total
        )


class _ProgressLines:
    def __init__(self) -> None:
        self._last = 0.0

    def __call__(self, stage: str, done: int, total: int) -> None:
        if done == 0 or time.monotonic() - self._last >= _SECONDS_BETWEEN_PROGRESS_LINES:
            self._last = time.monotonic()
            say(f"{stage}: {done} of {total}" if done else stage)


_Rows = Iterable[Sequence[Any]]
_ROWS_MEASURED = 200
"""How many of a table's first rows decide its layout. Later rows are printed as they come."""
_MAX_PADDED_WIDTH = 80


def print_table(columns: Sequence[str], rows: _Rows) -> None:
    """Prints one line a row, to grep. On a terminal, a short table is wrapped to its width."""
    rows = iter(rows)
    first = list(islice(rows, _ROWS_MEASURED + 1))
    is_number = [any(_is_number(row[index]) for row in first) for index in range(len(columns))]
    header = [escape_controls(name) for name in columns]
    cells = ([escape_controls(_cell_text(value)) for value in row] for row in chain(first, rows))
    if sys.stdout.isatty() and len(first) <= _ROWS_MEASURED:
        _print_wrapped(header, is_number, cells)
    else:
        _print_lines(header, is_number, cells)


def _print_csv(columns: Sequence[str], rows: _Rows) -> None:
    escape: Callable[[str], str] = escape_controls if sys.stdout.isatty() else str
    # With CRLF as its line end, the writer quotes a field that has a CR or an LF.
    csv.writer(sys.stdout).writerows(
        [
            escape(_cell_text(value) if _is_number(value) else escape_formula(_cell_text(value)))
            for value in row
        ]
        for row in chain([columns], rows)
    )


def _print_json(columns: Sequence[str], rows: _Rows) -> None:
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


PRINTERS = {"table": print_table, "csv": _print_csv, "json": _print_json}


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
    """Pads to the widths of the first rows. rich and tabulate would hold all rows in memory."""
    from rich.cells import cell_len

    first = list(islice(rows, _ROWS_MEASURED))
    columns = zip(header, *first, strict=True)
    widths = [min(max(map(cell_len, column)), _MAX_PADDED_WIDTH) for column in columns]
    for row in chain([header, ["-" * width for width in widths]], first, rows):
        padded = (
            (str.rjust if right else str.ljust)(cell, width - cell_len(cell) + len(cell))
            for cell, width, right in zip(row, widths, is_number, strict=True)
        )
        print("  ".join(padded).rstrip())


def _is_number(value: object) -> bool:
    return isinstance(value, int | float | Decimal) and not isinstance(value, bool)


def _cell_text(value: object) -> str:
    if value is None:
        return ""
    return to_json(value) if isinstance(value, bool | dict | list) else str(value)
