"""The commands that query, gate and maintain a published report."""

import sys
from datetime import date
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from pipeline.cli.arguments import (
    AsJson,
    Report,
    TableFormat,
    Where,
    option,
    parse_date_or_latest,
    parse_where,
)
from pipeline.cli.terminal import PRINTERS, Exit, say, show_progress, warn
from pipeline.history.snapshot import Snapshot
from pipeline.report.format import today
from pipeline.report.tables import Severity
from pipeline.support.errors import UsageError
from pipeline.support.formatting import format_count
from pipeline.support.storage import Location
from pipeline.syntax.json_text import to_json


def query(
    report: Report,
    sql: Annotated[
        str | None, typer.Argument(metavar="SQL", help="Leave out to list the views.")
    ] = None,
    file: Annotated[
        str | None, option("FILE", "Read the SQL from this file; - is stdin.", "--file", "-f")
    ] = None,
    format_: TableFormat = "table",
) -> None:
    """Query a report in DuckDB's SQL.

    \b
    Examples:
      twindiff query report
      twindiff query report "FROM drift_changes WHERE change = 'new'"
      twindiff query report --file weekly.sql --format csv > weekly.csv
    """
    from pipeline.query.connection import run_query
    from pipeline.query.views import describe_views

    location = Location.of(report)
    if file is not None:
        if sql is not None:
            raise UsageError("give either SQL or --file, not both")
        sql = _read_sql(file)
    if sql is None:
        Snapshot.of(location)
        PRINTERS[format_](["view", "meaning"], describe_views().items())
        return
    with run_query(location, sql, warn) as (columns, rows):
        PRINTERS[format_](columns, rows)


def _read_sql(file: str) -> str:
    try:
        content = sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()
        return content.decode("utf-8-sig")
    except OSError as error:
        raise UsageError(f"cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{file} is not UTF-8; save it as UTF-8") from None


def views(report: Report) -> None:
    """Print SQL that sets up the report's views in a stock DuckDB. It refreshes first.

    \b
    Example:
      twindiff views report > views.sql && duckdb -init views.sql
    """
    from pipeline.job.upkeep import export_views

    print(export_views(Location.of(report), warn), end="")


def check(
    report: Report,
    run_date: Annotated[
        str | None, option("YYYY-MM-DD", "Or latest. Today in UTC if not given.")
    ] = None,
    max_nonconforming: Annotated[
        str, typer.Option(metavar="N|N%", help="Drifting, silent, absent or untargeted devices.")
    ] = "0",
    max_rejects: Annotated[str, typer.Option(metavar="N|N%", help="Of the records read.")] = "0",
    min_documents: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="Fewer fail the gate.")
    ] = None,
    max_absent: Annotated[
        str | None, option("N|N%", "A limit of their own for devices that were missed.")
    ] = None,
    max_untargeted: Annotated[
        str | None, option("N|N%", "A limit of their own for devices with nothing to judge.")
    ] = None,
    severity: Annotated[
        Severity | None, typer.Option(help="Count only drift of this severity or worse.")
    ] = None,
    grace: Annotated[
        int | None,
        typer.Option(metavar="DAYS", min=0, help="The time that devices get to follow a target."),
    ] = None,
    where: Where = None,
    as_json: AsJson = False,
) -> None:
    """Hold one date to limits. Exits with 3 if one fails, and 2 if the date has no run.

    \b
    Example:
      twindiff check report --max-nonconforming 2% --max-rejects 10 --max-absent 1%
    """
    from pipeline.query.gate import Limit, Limits, check_limits

    limits = Limits(
        max_nonconforming=Limit("--max-nonconforming", max_nonconforming),
        max_rejects=Limit("--max-rejects", max_rejects),
        min_documents=min_documents,
        max_absent=None if max_absent is None else Limit("--max-absent", max_absent),
        severity=severity,
        grace=grace,
        max_untargeted=None
        if max_untargeted is None
        else Limit("--max-untargeted", max_untargeted),
    )
    day = today() if run_date is None else parse_date_or_latest(run_date)
    outcome = check_limits(Location.of(report), day, limits, parse_where(where), warn)
    if as_json:
        verdict = {"run_date": outcome.run_date, "passed": outcome.passed}
        print(to_json(verdict | vars(outcome.standing) | {"limits": outcome.results}))
    else:
        print(f"{outcome.run_date} {'passes' if outcome.passed else 'fails'} the gate")
        print(f"  {outcome.standing.in_words()}")
        for result in outcome.results:
            mark = "ok" if result.passed else "FAILED"
            print(f"  {mark:6} {result.flag} {result.limit}: {result.text}")
    raise typer.Exit(Exit.DONE if outcome.passed else Exit.DOES_NOT_CONFORM)


def refresh(report: Report) -> None:
    """Store the history where it is missing, damaged or behind the dates.

    \b
    Example:
      twindiff refresh report
    """
    from pipeline.job.upkeep import refresh_report

    with show_progress() as progress:
        dates = refresh_report(Location.of(report), partial(progress, "refreshing"), warn)
    say(
        f"Stored the history of {format_count(len(dates), 'date')}."
        if dates
        else "Nothing was behind."
    )


def prune(
    report: Report,
    keep_days: Annotated[
        int, typer.Option(metavar="N", min=0, help="Keep today and the N days before.")
    ],
) -> None:
    """Remove old dates and what dead runs left. The newest date always stays.

    \b
    Example:
      twindiff prune report --keep-days 90
    """
    from pipeline.job.upkeep import prune as prune_report

    pruned = prune_report(Location.of(report), keep_days, warn)
    dates = ", ".join(map(str, pruned.dates)) or "none"
    say(f"Dates removed: {dates}. Dead runs removed: {pruned.dead_runs}.")


def scrub(
    report: Report,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would change.")] = False,
) -> None:
    """Write the dates again, masked, whose files hold values that are secret now.

    \b
    Example:
      twindiff scrub report
    """
    from pipeline.job.upkeep import scrub as scrub_report

    dates = []

    def print_date(run_date: date, tables: list[str]) -> None:
        dates.append(run_date)
        print(f"{run_date}: {'would mask' if dry_run else 'masked'} secrets in {', '.join(tables)}")

    scrub_report(Location.of(report), print_date, dry_run=dry_run)
    done = "Would scrub" if dry_run else "Scrubbed"
    print(f"{done} {format_count(len(dates), 'date')}." if dates else "No date holds a secret.")
