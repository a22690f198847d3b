"""Refuses, once the input is read, a run that would prove nothing or would lose data."""

import difflib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from pipeline.base.errors import TransientError, UsageError
from pipeline.base.figures import counted, spelled
from pipeline.base.report_format import DamagedDateError, is_published
from pipeline.base.storage import Location
from pipeline.base.tables import DOCUMENTS
from pipeline.history.database import (
    ReportFiles,
    explaining_failures,
    open_database,
    run_rows,
    table_rows,
)
from pipeline.history.snapshot import Snapshot, read_report
from pipeline.job.counts import RunTally
from pipeline.job.diagnosis import likely_id_flag
from pipeline.job.preflight import CheckedJob
from pipeline.publish.draft import Draft
from pipeline.read.layout import Feed
from pipeline.read.outcomes import FeedTally

_FEWEST_LOST, _MOST_LOST_SHARE = 5, 0.1
"""A rerun may lack a few devices, as an export that is taken later does."""
_MEMORY = "384MiB"
_REPORTED = "SELECT doc_id FROM ({}) WHERE presence IS DISTINCT FROM 'silent'"


def require_sound_feeds(checked: CheckedJob, feeds: Mapping[Feed, FeedTally]) -> None:
    layout = checked.job.layout
    for name, feed in feeds.items():
        if feed.pages and not feed.last_pages:
            raise TransientError(
                f"the {'export' if name == 'pairs' else f'{name} feed'} is partial: every page read"
                f" ({feed.pages:,}) has a nextToken or cursor; fetch pages until one has none"
            )
    # A feed of targets has no times, and may have a pointer of its own to its ids.
    devices = [feed for name, feed in feeds.items() if name != "target"]
    targets = [feed for name, feed in feeds.items() if name == "target"]
    _require_found("--id-at", layout.id_at, devices)
    _require_found("--target-id-at", layout.target_id_at, targets)
    _require_found("--latest-by", layout.latest_by, devices)
    for name, feed in feeds.items() if targets else ():
        goes_by_key = name == "observed" and layout.target_key is not None
        if feed.without_an_id and not (feed.with_an_id or goes_by_key):
            flag = likely_id_flag(feed, checked.files[name])
            if name == "target" and feeds["observed"].with_an_id:
                flag = flag.replace("--id-at", "--target-id-at")
            raise UsageError(
                f"the records of the {name} feed have no id, so the two feeds cannot be joined;"
                f" try {flag}"
            )


def _require_found(flag: str, pointer: str | None, feeds: Iterable[FeedTally]) -> None:
    for feed in feeds:
        if pointer and flag in feed.flags_missed - feed.flags_found:
            raise UsageError(f"no record has anything at {flag} {pointer}{_nearest(pointer, feed)}")


def require_labels_found(checked: CheckedJob, tally: RunTally) -> None:
    """With a label that no device has, an override or a layer would hold none of them."""
    overrides = enumerate(checked.rules.overrides)
    users = {name: f"overrides[{index}]" for index, override in overrides for name in override.when}
    for layer in checked.layers:
        users |= dict.fromkeys(layer.template.labels, f"the layer {layer.template.shown}")
    for name, user in users.items() if tally.pairs.documents else ():
        if name not in tally.pairs.labels:
            pointer = checked.job.layout.labels.get(name)
            cause = (
                "its column in the inventory is empty"
                if pointer is None
                else f"nothing was found at {pointer}{_nearest(pointer, tally.all_feeds())}"
            )
            raise UsageError(f"{user} goes by the label {name}, which no device has: {cause}")


def _nearest(pointer: str, feed: FeedTally) -> str:
    """A field's own name counts most: `/serial` is nearer to `/meta/Serial` than to `/site`."""

    def likeness(field: str) -> float:
        whole = field.casefold(), pointer.casefold()
        names = (text.rpartition("/")[2] for text in whole)
        ratios = (difflib.SequenceMatcher(None, *pair).ratio() for pair in (names, whole))
        return 2 * next(ratios) + next(ratios)

    nearest = max((field for field in feed.scalars if field != pointer), key=likeness, default=None)
    return "" if nearest is None else f"; the nearest field is {spelled(nearest)}"


def require_no_loss(report: Location, draft: Draft, files: Sequence[str]) -> None:
    """An export that was cut short must not replace the good run of its date."""

    def count_the_lost(snapshot: Snapshot) -> tuple[int, int]:
        run = next((run for run in snapshot.runs if run.run_date == draft.run_date), None)
        if run is None or run.manifest is None or run.manifest.numbered_ids:
            return 0, 0
        before = _REPORTED.format(run_rows(run, DOCUMENTS))
        now = _REPORTED.format(table_rows(draft.folder, files, DOCUMENTS))
        with open_database(ReportFiles(report), _MEMORY) as db, explaining_failures(db, snapshot):
            lost = f"FROM ({before}) ANTI JOIN ({now}) USING (doc_id)"
            return len(db.sql(lost)), len(db.sql(before))

    lost = reported = 0
    if is_published(report, draft.run_date):
        # A rerun is how a damaged date is repaired.
        with suppress(DamagedDateError):
            lost, reported = read_report(report, count_the_lost)
    if lost >= _FEWEST_LOST and lost > _MOST_LOST_SHARE * reported:
        raise TransientError(
            f"this run lacks {lost:,} of the {counted(reported, 'device')} that reported in the"
            f" published run of {draft.run_date}, so that run stays. If the input was cut short,"
            " run again on all of it; to publish this one all the same, give --replace"
        )
