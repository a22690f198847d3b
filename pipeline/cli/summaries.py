"""The commands that tell people what a night found: `summary`, `problems`, `show` and `html`."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from pipeline.cli.arguments import (
    AsJson,
    Report,
    RunDate,
    TableFormat,
    Top,
    Where,
    option,
    parse_date_or_latest,
    parse_where,
)
from pipeline.cli.terminal import PRINTERS, print_table, say, warn
from pipeline.support.formatting import (
    contrast_values,
    format_count,
    format_number,
    format_sides,
    format_text,
    round_delta,
)
from pipeline.support.storage import Location
from pipeline.syntax.json_text import to_json

if TYPE_CHECKING:
    from pipeline.query.date_reader import DateReader
    from pipeline.query.questions import DeviceDetails

_MAX_HEADING_LENGTH = 2000
_LEAF_COLUMNS = ["path", "severity", "wanted", "observed", "delta", "allowed", "unit"]
_PROBLEM_COLUMNS_SQL = "problem_id, state, severity, devices, joined, recovered, title"
_DEVIATION_COLUMNS_SQL = (
    "doc_id, path, coalesce(expected, target_value) AS wanted, observed_value AS observed,"
    " since, last_seen, labels"
)


def summary(
    report: Report,
    run_date: RunDate = "latest",
    format_: Annotated[
        Literal["text", "markdown", "json"], typer.Option("--format", help="How to print.")
    ] = "text",
    where: Where = None,
    top: Top = 8,
) -> None:
    """Say on one screen what a night found, the most urgent first.

    \b
    Examples:
      twindiff summary report
      twindiff summary report --where site=Oslo --format markdown
    """
    from pipeline.present.sentences import as_markdown, as_text
    from pipeline.query.date_reader import query_date
    from pipeline.query.questions import read_digest, read_json_digest

    def summarise(reader: "DateReader") -> str:
        if format_ == "json":
            return to_json(read_json_digest(reader, top))
        return (as_text if format_ == "text" else as_markdown)(read_digest(reader, top))

    labels, day = parse_where(where), parse_date_or_latest(run_date)
    print(query_date(Location.of(report), day, labels, summarise, warn))


def problems(
    report: Report,
    problem_id: Annotated[
        str | None, typer.Argument(metavar="PROBLEM_ID", help="Leave out to list the problems.")
    ] = None,
    run_date: RunDate = "latest",
    where: Where = None,
    format_: TableFormat = "table",
) -> None:
    """List a date's problems, the most urgent first, or the open deviations of one.

    \b
    Examples:
      twindiff problems report --where site=Oslo
      twindiff problems report P260305-f219 --format csv > devices.csv
    """
    from pipeline.query.date_reader import query_date
    from pipeline.query.questions import list_deviations, list_problems

    def print_rows(reader: "DateReader") -> None:
        if problem_id is None:
            table = list_problems(reader, _PROBLEM_COLUMNS_SQL if format_ == "table" else "*")
        else:
            columns = _DEVIATION_COLUMNS_SQL if format_ == "table" else "*"
            with_source = format_ == "table" and reader.manifest.has_target_sources
            table = list_deviations(reader, columns, problem_id, with_source=with_source)
        PRINTERS[format_](*table)

    query_date(
        Location.of(report), parse_date_or_latest(run_date), parse_where(where), print_rows, warn
    )


def show(
    report: Report,
    doc_id: Annotated[str, typer.Argument(metavar="DOC_ID", help="The device's id.")],
    run_date: RunDate = "latest",
    as_json: AsJson = False,
) -> None:
    """Show one device: its open deviations, its waived rows and its past episodes.

    \b
    Examples:
      twindiff show report pump-12
      twindiff show report pump-12 --run-date 2026-03-05
    """
    from pipeline.query.date_reader import query_date
    from pipeline.query.questions import read_device

    day = parse_date_or_latest(run_date)
    device = query_date(
        Location.of(report), day, {}, lambda reader: read_device(reader, doc_id), warn
    )
    if as_json:
        print(to_json(device))
    else:
        _print_device(device)


def html(
    report: Report,
    out: Annotated[str, option("FILE", "The page to write.")],
    run_date: RunDate = "latest",
    where: Where = None,
    top: Top = 200,
) -> None:
    """Write one date as a self-contained page.

    \b
    Example:
      twindiff html report --out drift.html
    """
    from pipeline.present.page.render import write_page

    page, day = Location.of(out), parse_date_or_latest(run_date)
    shown_day = write_page(Location.of(report), day, parse_where(where), top, page, warn)
    say(f"Wrote {page} for {shown_day}")


def _print_device(device: "DeviceDetails") -> None:
    from pipeline.present.sentences import describe_history_start

    labels = "".join(f", {name}={value}" for name, value in device.labels.items())
    print(format_text(device.doc_id + labels, _MAX_HEADING_LENGTH))
    verb = "compared" if device.presence == "untargeted" else "seen"
    if device.last_seen:
        state = f"Last {verb} on {device.last_seen}"
        deviations = f", with {format_count(len(device.deviations), 'open deviation')}"
    else:
        state, deviations = f"Not {verb} since the history starts", ""
    if device.presence != "compared":
        state += f"; {device.presence} on {device.run_date}"
    print(f"{state}{deviations}.")
    source = ["source"] if any(row["source"] for row in device.deviations + device.waived) else []
    last_seen = ["last_deviated"] if any(row["last_deviated"] for row in device.deviations) else []
    sections = {
        "Open deviations": (
            [*_LEAF_COLUMNS, *source, "since", "problem", *("not seen after" for _ in last_seen)],
            [
                [
                    *_leaf_cells(row, source),
                    _format_start(row, "since"),
                    row["problem_id"],
                    *map(row.get, last_seen),
                ]
                for row in device.deviations
            ],
        ),
        "Waived": (
            [*_LEAF_COLUMNS, *source, "waiver"],
            [[*_leaf_cells(row, source), row["waiver"]] for row in device.waived],
        ),
        "Past episodes": (
            ["path", "opened", "closed", "runs"],
            [
                [row["path"], _format_start(row, "opened"), row["closed"], row["runs"]]
                for row in device.episodes
            ],
        ),
        "Rejects": (
            ["source", "record", "reason", "message"],
            [list(row.values()) for row in device.rejects],
        ),
    }
    for heading, (columns, rows) in sections.items():
        if rows:
            print(f"\n{heading}")
            print_table(columns, rows)
    print(f"\n{describe_history_start(device.history_start, device.damaged_date)}")


def _leaf_cells(row: dict[str, Any], extra_columns: list[str]) -> list[object]:
    target, observed = contrast_values(row["target_value"], row["observed_value"])
    sides = (row["target_type"], target), (row["observed_type"], observed)
    numbers = round_delta(row["delta"], row["allowed"])
    return [
        row["path"],
        row["severity"],
        *format_sides(*sides, row["expected"]),
        *(None if number is None else format_number(number) for number in numbers),
        row["unit"],
        *(row[column] for column in extra_columns),
    ]


def _format_start(row: dict[str, Any], column: str) -> str:
    return f"{row[column]}{' or earlier' if row['may_be_older'] else ''}"
