"""The first part of a step: which devices are known, and when each was last seen."""

from collections.abc import Iterator
from datetime import date

import polars as pl

from pipeline.history.frames import run_frames, word
from pipeline.history.snapshot import Run
from pipeline.history.tables import DAYS_MISSED, DAYS_REMEMBERED
from pipeline.report.format import Manifest
from pipeline.report.tables import DOCUMENTS, REJECTS

IS_COMPARED = pl.col("presence") == "compared"

_NAMED = ("doc_id", "presence", "labels", "own_rules", "deviations", "conforms", "source", "record")
_NO_LABELS = pl.lit({}, pl.Map(pl.String, pl.String))


def days_since(column: str, run_date: date) -> pl.Expr:
    return (pl.lit(run_date) - pl.col(column)).dt.total_days()


def named_devices(run: Run, manifest: Manifest) -> Iterator[pl.DataFrame]:
    """Yields a row for each document, and for each reject that has an id."""
    of_a_document = {
        "presence": pl.col("presence").cast(pl.Categorical),
        "source": pl.lit(None, pl.String),
        "record": pl.lit(None, pl.Int64),
    }
    of_a_reject = {
        "presence": word("rejected"),
        "own_rules": pl.lit(None, pl.Boolean),
        "deviations": pl.lit(None, pl.Int64),
        "conforms": pl.lit(None, pl.Boolean),
    }
    yield from run_frames(
        run, DOCUMENTS, lambda rows: rows.with_columns(**of_a_document).select(_NAMED)
    )
    if manifest.counts.rejects:
        for rows in run_frames(run, REJECTS, lambda rows: rows.drop_nulls("doc_id")):
            yield rows.with_columns(**of_a_reject).select(_NAMED)


def next_devices(
    named: pl.DataFrame, earlier: pl.DataFrame, run_date: date, manifest: Manifest
) -> pl.DataFrame:
    """Returns the rows of `DEVICES` numbered as `device`.

    For the rest of the step they also have `was_known`, `was_gone`, `has_left`, `has_same_rules`
    and `previous_seen_labels`.
    """
    was_gone = pl.col("presence") == "gone"
    earlier = earlier.filter(~(was_gone & (days_since("last_named", run_date) > DAYS_REMEMBERED)))
    earlier = earlier.rename(lambda name: name if name in ("id", "doc_id") else f"previous_{name}")
    both = _one_row_each(named).join(
        earlier, "id", "full", coalesce=True, maintain_order="left_right"
    )
    both = both.with_columns(pl.coalesce("doc_id", "doc_id_right"))

    # An inventory gives each device that it lists a document, so any other has left the fleet.
    has_inventory = manifest.inventory is not None
    was_gone = pl.col("previous_presence").eq_missing("gone")
    reported = days_since("previous_last_reported", run_date)
    is_awaited = (reported <= DAYS_MISSED) & ~was_gone & (not has_inventory)
    otherwise = pl.when(is_awaited).then(word("absent")).otherwise(word("gone"))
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

    def at_last_sighting(tonight: pl.Expr, name: str) -> pl.Expr:
        return pl.when(IS_COMPARED).then(tonight).otherwise(f"previous_{name}")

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
        # The drift of a device that has left is dropped, so on its return no cause can be told.
        rules_hash=pl.when(~has_left).then(
            at_last_sighting(word(manifest.rules_hash), "rules_hash")
        ),
        deviations=pl.when(~has_left)
        .then(at_last_sighting(pl.col("deviations"), "deviations"))
        .fill_null(0),
        was_known=pl.col("previous_presence").is_not_null(),
        was_gone=was_gone,
        has_left=has_left,
        has_same_rules=IS_COMPARED & has_same_rules.fill_null(False),
    )


def _one_row_each(named: pl.DataFrame) -> pl.DataFrame:
    """A document counts before any reject, and of those the first that has labels."""
    if named["source"].count():
        order = pl.col("source").is_not_null(), pl.col("labels").is_null(), "source", "record"
        named = named.sort(*order, maintain_order=True).unique(
            "id", keep="first", maintain_order=True
        )
    return named.drop("source", "record")


def _latest_labels(known: pl.Series, tonight: pl.Series) -> pl.Expr:
    """Returns each label that a device ever had, with its latest value."""
    entries = (pl.lit(labels).map.entries().fill_null([]) for labels in (known, tonight))
    if known.count() and not known.equals(tonight):
        return pl.concat_list(entries).list.to_map()
    return pl.coalesce(pl.lit(tonight), _NO_LABELS)


def with_unproven(devices: pl.DataFrame, drift: pl.DataFrame) -> pl.DataFrame:
    """A device drifts while a deviation is open for lack of proof, whatever its document says."""
    if not drift["last_deviated"].count():
        return devices
    unproven = drift["device"].filter(drift["last_deviated"].is_not_null()).value_counts()
    counts = pl.col("device").replace_strict(*unproven, default=0, return_dtype=pl.Int64)
    more = pl.when(IS_COMPARED).then(counts).otherwise(0)
    return devices.with_columns(
        deviations=pl.col("deviations") + more, conforms=pl.col("conforms") & (more == 0)
    )


def presences(devices: pl.DataFrame) -> list[tuple[str, bool | None, int]]:
    """Returns what `Standing.of` takes."""
    return devices.group_by("presence", "conforms").len().rows()
