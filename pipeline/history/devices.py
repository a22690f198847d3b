"""The first part of a step: which devices are known, and when each was last seen."""

from collections.abc import Iterator
from datetime import date

import polars as pl

from pipeline.history.frames import category, read_run_table
from pipeline.history.snapshot import Run
from pipeline.history.tables import MAX_DAYS_GONE, MAX_DAYS_MISSED
from pipeline.report.format import Manifest
from pipeline.report.tables import DOCUMENTS, REJECTS

IS_COMPARED = pl.col("presence") == "compared"

_REJECT_ORIGIN = ("source", "record")
_COLUMNS = ("doc_id", "presence", "labels", "own_rules", "deviations", "conforms", *_REJECT_ORIGIN)
_NO_LABELS = pl.lit({}, pl.Map(pl.String, pl.String))


def days_since(column: str, run_date: date) -> pl.Expr:
    return (pl.lit(run_date) - pl.col(column)).dt.total_days()


def read_devices(run: Run, manifest: Manifest) -> Iterator[pl.DataFrame]:
    """Yields a row for each document, and for each reject that has an id."""
    document_columns = {
        "presence": pl.col("presence").cast(pl.Categorical),
        "source": pl.lit(None, pl.String),
        "record": pl.lit(None, pl.Int64),
    }
    reject_columns = {
        "presence": category("rejected"),
        "own_rules": pl.lit(None, pl.Boolean),
        "deviations": pl.lit(None, pl.Int64),
        "conforms": pl.lit(None, pl.Boolean),
    }
    yield from read_run_table(
        run, DOCUMENTS, lambda rows: rows.with_columns(**document_columns).select(_COLUMNS)
    )
    if manifest.counts.rejects:
        for rows in read_run_table(run, REJECTS, lambda rows: rows.drop_nulls("doc_id")):
            yield rows.with_columns(**reject_columns).select(_COLUMNS)


def update_devices(
    tonight: pl.DataFrame, earlier: pl.DataFrame, run_date: date, manifest: Manifest
) -> pl.DataFrame:
    """Returns tonight's rows of `DEVICES`, numbered in the column `device`.

    For the rest of the step they also have `was_known`, `was_gone`, `has_left`, `has_same_rules`
    and `previous_seen_labels`.
    """
    was_gone = pl.col("presence") == "gone"
    earlier = earlier.filter(~(was_gone & (days_since("last_named", run_date) > MAX_DAYS_GONE)))
    earlier = earlier.rename(lambda name: name if name in ("id", "doc_id") else f"previous_{name}")
    both = _deduplicate(tonight).join(
        earlier, "id", "full", coalesce=True, maintain_order="left_right"
    )
    both = both.with_columns(pl.coalesce("doc_id", "doc_id_right"))

    # An inventory gives each device that it lists a document, so any other has left the fleet.
    has_inventory = manifest.inventory is not None
    was_gone = pl.col("previous_presence").eq_missing("gone")
    days_unreported = days_since("previous_last_reported", run_date)
    is_awaited = (days_unreported <= MAX_DAYS_MISSED) & ~was_gone & (not has_inventory)
    otherwise = pl.when(is_awaited).then(category("absent")).otherwise(category("gone"))
    both = both.with_columns(
        presence=pl.coalesce("presence", otherwise),
        last_named=pl.when(pl.col("presence").is_null())
        .then("previous_last_named")
        .otherwise(run_date),
        known_labels=_latest_labels(both["previous_known_labels"], both["labels"]),
    )

    is_seen = IS_COMPARED | (pl.col("presence") == "untargeted")
    has_left = (pl.col("presence") == "gone") & has_inventory
    has_same_rules = (
        (pl.col("previous_rules_hash") == manifest.rules_hash)
        & (pl.col("previous_seen_labels") == pl.col("labels"))
        & ~(pl.col("previous_own_rules") | pl.col("own_rules"))
    )

    def at_last_sighting(value: pl.Expr, name: str) -> pl.Expr:
        return pl.when(IS_COMPARED).then(value).otherwise(f"previous_{name}")

    return both.select(
        "id",
        "doc_id",
        "presence",
        "conforms",
        "known_labels",
        "last_named",
        "previous_seen_labels",
        device=pl.int_range(pl.len(), dtype=pl.UInt32),
        seen=is_seen,
        # A silent document has only its target's labels, so the device keeps those that it had.
        labels=pl.when(is_seen).then("labels").otherwise("known_labels"),
        silent_labels=pl.when(pl.col("presence") == "silent").then("labels"),
        last_reported=pl.when(is_seen).then(run_date).otherwise("previous_last_reported"),
        seen_before="previous_last_seen",
        last_seen=at_last_sighting(pl.lit(run_date), "last_seen"),
        seen_labels=at_last_sighting(pl.col("labels"), "seen_labels"),
        own_rules=at_last_sighting(pl.col("own_rules"), "own_rules"),
        # The drift of a device that has left is dropped, so on its return no cause is known.
        rules_hash=pl.when(~has_left).then(
            at_last_sighting(category(manifest.rules_hash), "rules_hash")
        ),
        deviations=pl.when(~has_left)
        .then(at_last_sighting(pl.col("deviations"), "deviations"))
        .fill_null(0),
        was_known=pl.col("previous_presence").is_not_null(),
        was_gone=was_gone,
        has_left=has_left,
        has_same_rules=IS_COMPARED & has_same_rules.fill_null(False),
    )


def _deduplicate(tonight: pl.DataFrame) -> pl.DataFrame:
    """Keeps one row for each id: its document, or else its first reject that has labels."""
    if tonight["source"].count():
        order = pl.col("source").is_not_null(), pl.col("labels").is_null(), *_REJECT_ORIGIN
        tonight = tonight.sort(*order, maintain_order=True)
        tonight = tonight.unique("id", keep="first", maintain_order=True)
    return tonight.drop(_REJECT_ORIGIN)


def _latest_labels(known: pl.Series, tonight: pl.Series) -> pl.Expr:
    """Returns each label that a device ever had, with its latest value."""
    entries = (pl.lit(labels).map.entries().fill_null([]) for labels in (known, tonight))
    if known.count() and not known.equals(tonight):
        return pl.concat_list(entries).list.to_map()
    return pl.coalesce(pl.lit(tonight), _NO_LABELS)


def with_unproven(devices: pl.DataFrame, drift: pl.DataFrame) -> pl.DataFrame:
    """Counts the deviations that are open for lack of proof, which no document shows."""
    if not drift["last_deviated"].count():
        return devices
    unproven = drift["device"].filter(drift["last_deviated"].is_not_null()).value_counts()
    counts = pl.col("device").replace_strict(*unproven, default=0, return_dtype=pl.Int64)
    extra = pl.when(IS_COMPARED).then(counts).otherwise(0)
    return devices.with_columns(
        deviations=pl.col("deviations") + extra, conforms=pl.col("conforms") & (extra == 0)
    )


def count_presences(devices: pl.DataFrame) -> list[tuple[str, bool | None, int]]:
    """Counts the devices by `presence` and `conforms`, for `Standing.of`."""
    return devices.group_by("presence", "conforms").len().rows()
