"""The names in a report: all that its writer and its readers have to agree on."""

import json
import re
from datetime import UTC, date, datetime
from typing import Any

from pipeline.base.errors import UsageError
from pipeline.base.storage import Location

FORMAT_VERSION = 1
MANIFEST = "manifest.json"

NEAR_LIMIT = 0.8 * (1 - 1e-12)
"""The share of its allowance from which a leaf is near its limit, less room for rounding."""

_DATE_FOLDER = re.compile(r"run_date=([0-9]{4}-[0-9]{2}-[0-9]{2})")


def today() -> date:
    return datetime.now(UTC).date()


def date_folder(report: Location, run_date: date) -> Location:
    return report / f"run_date={run_date.isoformat()}"


def require_whole_report(report: Location) -> Location:
    if _DATE_FOLDER.fullmatch(report.path.rstrip("/").rpartition("/")[2]):
        raise UsageError(f"{report} is one date of a report; give the folder above it")
    return report


def folder_dates(report: Location) -> list[date]:
    """Oldest first, published or not."""
    matches = map(_DATE_FOLDER.fullmatch, report.names())
    return [date.fromisoformat(match[1]) for match in matches if match]


def published_dates(report: Location) -> list[date]:
    if not require_whole_report(report).is_dir():
        raise UsageError(f"there is no report at {report}")
    return [day for day in folder_dates(report) if MANIFEST in date_folder(report, day).names()]


def read_manifest(report: Location, run_date: date) -> dict[str, Any] | None:
    location = date_folder(report, run_date) / MANIFEST
    try:
        with location.open() as stream:
            manifest: dict[str, Any] = json.load(stream)
    except FileNotFoundError:
        return None
    except ValueError:
        raise UsageError(f"{location} is damaged; run that date again") from None
    if manifest["format_version"] > FORMAT_VERSION:
        raise UsageError(f"{location} was written by a newer twindiff; upgrade to read it")
    return manifest


def choose_date(report: Location, wanted: date | None) -> date:
    """The date if the report has it; for None, its newest."""
    dates = published_dates(report)
    if not dates:
        raise UsageError(f"there is no report at {report}: it has no published date")
    if wanted is not None and wanted not in dates:
        raise UsageError(f"{report} has no run for {wanted}; its newest is of {dates[-1]}")
    return wanted or dates[-1]
