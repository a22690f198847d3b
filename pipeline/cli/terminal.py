"""Messages and progress for people, on stderr.

Rows on stdout, as they come: a table, CSV or JSON.

A signal that asks a command to stop becomes an exception, so that every cleanup runs.
"""

import csv
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from enum import IntEnum
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, NoReturn

from pipeline.job.summary import DryRunSummary, Summary
from pipeline.support.formatting import counted, no_formula, visible
from pipeline.syntax.json_text import to_json

if TYPE_CHECKING:
    from pipeline.support.workers import Progress

_SECONDS_BETWEEN_LINES = 30
_WARNINGS_SHOWN = 20
_PATHS_SHOWN = 15


class Exit(IntEnum):
    DONE = 0
    RETRY = 1
    WRONG = 2
    DOES_NOT_CONFORM = 3


def say(message: str) -> None:
    """Lines after the first are indented, so that text from a device cannot pose as a message."""
    first, *rest = map(visible, message.split("\n"))
    print(
        first,
        *(line if line.startswith("  ") else f"  {line}" for line in rest),
        sep="\n",
        file=sys.stderr,
    )


def warn(warning: str) -> None:
    say(f"warning: {visible(warning)}")


def warn_of_all(warnings: Sequence[str]) -> None:
    for warning in warnings[:_WARNINGS_SHOWN]:
        warn(warning)
    if len(warnings) > _WARNINGS_SHOWN:
        warn(f"and {len(warnings) - _WARNINGS_SHOWN:,} more")


def say_summary(summary: Summary) -> None:
    warn_of_all(summary.warnings)
    done = "Dry run, nothing published to" if isinstance(summary, DryRunSummary) else "Published"
    say(f"{done} {summary.report} in {summary.seconds:.1f} s")
    say(f"  devices      {summary.in_words()}")
    if summary.left_out:
        say(f"  left out     {counted(summary.left_out, 'live object')} with no manifest")
    statuses = ", ".join(f"{count:,} {status}" for status, count in summary.leaves.items() if count)
    say(f"  leaves       {statuses}")
    if summary.waived:
        say(f"  waived       {summary.waived:,} of those leaves")
    say(f"  rejects      {summary.rejects:,} of {summary.records:,} records")
    for place, worst in enumerate(summary.worst_paths):
        say(f"  {'' if place else 'worst paths':12} {visible(worst.path)} ({worst.deviations:,})")
    if summary.replaces:
        say(f"  replaces     the run {summary.replaces[-1]} of this date")


def say_changes(summary: DryRunSummary) -> None:
    day = summary.compared_with
    say(f"Against the published run of {day}" if day else "Against a report with no run yet")
    for fate, counts in {"go": summary.hidden, "come": summary.revealed}.items():
        say(f"  {counted(sum(counts.values()), 'deviation')} would {fate}")
        for path, count in islice(counts.items(), _PATHS_SHOWN):
            say(f"  {count:11,}  {visible(path)}")
        if (more := len(counts) - _PATHS_SHOWN) > 0:
            say(f"  {'':11}  and {counted(more, 'more path')}, which --json lists")


@contextmanager
def showing_progress() -> Iterator["Progress"]:
    """A bar on a terminal; under cron, a plain line when a stage starts and then now and again."""
    if not sys.stderr.isatty():
        yield _Lines()
        return
    from rich.console import Console
    from rich.progress import Progress as Bars

    with Bars(console=Console(stderr=True), transient=True, redirect_stdout=False) as bars:
        bar = bars.add_task("starting", total=None)
        yield lambda stage, done, total: bars.update(
            bar, description=stage, completed=done, total=total
        )


class _Lines:
    def __init__(self) -> None:
        self._last = 0.0

    def __call__(self, stage: str, done: int, total: int) -> None:
        if done == 0 or time.monotonic() - self._last >= _SECONDS_BETWEEN_LINES:
            self._last = time.monotonic()
            say(f"{stage}: {done} of {total}" if done else stage)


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
    """The first rows set the widths. rich and tabulate would hold millions of rows in memory."""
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


_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_RETRY_SECONDS = 0.01


class Stopped(BaseException):
    """Not an Exception, so that it passes every handler on its way out."""


@contextmanager
def stopped_by_signals() -> Iterator[None]:
    """The first signal raises Stopped. Later ones are ignored, and cannot cut a cleanup short."""
    stops: list[Stopped] = []
    usual_hook = sys.unraisablehook

    def stop(number: int, _frame: object) -> NoReturn:
        for ignored in _SIGNALS:
            signal.signal(ignored, signal.SIG_IGN)
        stops.append(Stopped(f"stopped by {signal.Signals(number).name}"))
        raise stops[0]

    def on_dropped(dropped: "sys.UnraisableHookArgs") -> None:
        """A signal may arrive in a library's `__del__`, and Python drops what is raised there."""
        if isinstance(dropped.exc_value, Stopped):
            signal.signal(signal.SIGALRM, stop_again)
            signal.setitimer(signal.ITIMER_REAL, _RETRY_SECONDS, _RETRY_SECONDS)
        else:
            usual_hook(dropped)

    def stop_again(_number: int, _frame: object) -> None:
        is_cleaning_up = sys.exception() is not None
        if not is_cleaning_up:
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise stops[0]

    sys.unraisablehook = on_dropped
    for number in _SIGNALS:
        is_under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
        if not is_under_nohup:
            signal.signal(number, stop)
    try:
        yield
    except Exception as error:
        # Native code that a signal interrupts may raise an error of its own in place of ours.
        if stops:
            raise stops[0] from error
        raise
    finally:
        sys.unraisablehook = usual_hook
        if stops:
            signal.setitimer(signal.ITIMER_REAL, 0)
