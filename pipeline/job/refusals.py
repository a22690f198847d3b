"""Refuses, once the input is read, a run that would prove nothing or would lose data."""

import difflib
from collections.abc import Mapping, Sequence
from contextlib import suppress

from pipeline.history.snapshot import Snapshot, read_report
from pipeline.job.counts import RunTally
from pipeline.job.diagnosis import USE_LAYERS_HINT, describe_id_pointer
from pipeline.job.preflight import CheckedJob
from pipeline.query.database import (
    ReportFiles,
    open_database,
    scan_draft,
    scan_run,
    translate_errors,
)
from pipeline.read.layout import Feed, Layout, id_parts
from pipeline.read.outcomes import FeedTally
from pipeline.read.records.flat import explain_masked_names
from pipeline.report.format import DamagedDateError, is_published
from pipeline.report.stores.store import Draft
from pipeline.report.tables import DOCUMENTS, MASK
from pipeline.support.errors import INIT_ADVICE, TransientError, UsageError
from pipeline.support.formatting import format_count, format_text
from pipeline.support.storage import Location

_MIN_LOST_DEVICES, _MAX_LOST_SHARE = 5, 0.1
"""A rerun may lack a few devices, as an export that is taken later does."""
_MEMORY = "384MiB"
_REPORTING_DEVICES = "SELECT doc_id FROM ({}) WHERE presence <> 'silent'"


def require_usable_feeds(checked: CheckedJob, feeds: Mapping[Feed, FeedTally]) -> None:
    for name, feed in feeds.items():
        if feed.pages and not feed.last_pages:
            raise TransientError(
                f"the {'export' if name == 'pairs' else f'{name} feed'} is partial: every page read"
                f" ({feed.pages:,}) has a nextToken or cursor; fetch pages until one has none"
            )
        _require_pointers_found(checked.job.layout, name, feed)
    if "target" in feeds:
        _require_ids_to_join_on(checked.job.layout, feeds)


def _require_pointers_found(layout: Layout, name: Feed, feed: FeedTally) -> None:
    given = {
        "--id-at": " or ".join(id_parts(layout)),
        "--target-id-at": layout.target_id_at,
        "--latest-by": layout.latest_by,
    }
    for flag, pointer in given.items():
        if pointer and flag in feed.flags_missed - feed.flags_found:
            records = "record" if name == "pairs" else f"{name} record"
            raise UsageError(
                f"no {records} has anything at {flag} {pointer}{_hint_nearest(pointer, feed)};"
                f" {INIT_ADVICE}"
            )


def _require_ids_to_join_on(layout: Layout, feeds: Mapping[Feed, FeedTally]) -> None:
    # Under `--target-key` an observed record finds its target without an id of its own.
    needing_ids: list[Feed] = ["target"] if layout.target_key else ["observed", "target"]
    for name in needing_ids:
        if feeds[name].without_an_id and not feeds[name].with_an_id:
            layers = f"; {USE_LAYERS_HINT}" if name == "target" else ""
            raise UsageError(
                f"the {name} records have no id{describe_id_pointer(layout, name)}, so the two"
                f" feeds cannot be joined; {INIT_ADVICE}{layers}"
            )


def require_labels_found(checked: CheckedJob, tally: RunTally) -> None:
    """Refuses an override or a layer that uses a label no device has, and so could never apply."""
    if not tally.pairs.documents:
        # `require_something_compared` has the better message for that.
        return
    overrides = enumerate(checked.rules.overrides)
    users = {name: f"overrides[{index}]" for index, override in overrides for name in override.when}
    for layer in checked.layers:
        users |= dict.fromkeys(layer.template.labels, f"the layer {layer.template.shown}")
    for name, user in users.items():
        if name not in tally.pairs.labels:
            pointer = checked.job.layout.labels.get(name)
            cause = (
                "its column in the inventory is empty"
                if pointer is None
                else f"nothing was found at {pointer}{_hint_nearest(pointer, tally.all_feeds())}"
            )
            raise UsageError(
                f"{user} goes by the label {name}, which no device has: {cause}."
                " Mend the label, or take out what goes by it"
            )


def _hint_nearest(pointer: str, feed: FeedTally) -> str:
    def ratio(one: str, other: str) -> float:
        return difflib.SequenceMatcher(None, one.casefold(), other.casefold()).ratio()

    def likeness(field: str) -> float:
        # The last segment counts double: `/serial` is nearer to `/meta/Serial` than to `/site`.
        of_last_segments = ratio(field.rpartition("/")[2], pointer.rpartition("/")[2])
        return 2 * of_last_segments + ratio(field, pointer)

    fields = [field for field in feed.scalars if field not in (pointer, MASK)]
    hint = f"; the nearest field is {format_text(max(fields, key=likeness))}" if fields else ""
    return hint + explain_masked_names(feed.scalars)


def require_no_lost_devices(report: Location, draft: Draft, files: Sequence[str]) -> None:
    """Refuses to replace a date's run with one that lacks many of its devices, as if cut short."""

    def count_lost(snapshot: Snapshot) -> tuple[int, int]:
        run = next((run for run in snapshot.runs if run.run_date == draft.run_date), None)
        if run is None or run.manifest is None or run.manifest.numbered_ids:
            return 0, 0
        before = _REPORTING_DEVICES.format(scan_run(run, DOCUMENTS))
        now = _REPORTING_DEVICES.format(scan_draft(draft.folder, files, DOCUMENTS))
        with open_database(ReportFiles(report), _MEMORY) as db, translate_errors(db, snapshot):
            lost = f"FROM ({before}) ANTI JOIN ({now}) USING (doc_id)"
            return len(db.sql(lost)), len(db.sql(before))

    lost = reported = 0
    if is_published(report, draft.run_date):
        # A rerun is how a damaged date is repaired.
        with suppress(DamagedDateError):
            lost, reported = read_report(report, count_lost)
    if lost >= _MIN_LOST_DEVICES and lost > _MAX_LOST_SHARE * reported:
        raise TransientError(
            f"this run lacks {lost:,} of the {format_count(reported, 'device')} that reported in"
            f" the published run of {draft.run_date}, so that run stays. If the input was cut"
            " short, run again on all of it; to publish this one all the same, give --replace"
        )
