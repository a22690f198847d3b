"""Picks out of a date's leaves, and out of earlier dates, the little that a step needs."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import date
from functools import cache, partial

import polars as pl

from pipeline.base.report_format import DamagedDateError
from pipeline.base.tables import EXPECTATIONS_MET, LEAVES, PATHS, PEER_PATHS
from pipeline.history.frames import conformed, no_rows, run_file_rows, run_frames
from pipeline.history.partitions import Partitions
from pipeline.history.parts import part_depths
from pipeline.history.snapshot import Run, Snapshot

IS_OPEN_OR_WAIVED = pl.col("deviates") | pl.col("waiver").is_not_null()
IS_NUMBERED = pl.col("path").cast(pl.String).str.contains("/~#", literal=True)
UNNUMBERED_PATH = pl.col("path").cast(pl.String).str.replace_all("/~#[0-9]+", "/~#")
"""An element whose name is secret has a number instead, and each run gives out its own."""

_PATH_HASH = pl.col("path").cast(pl.String).hash(2)
LEAF_HASH = (pl.col("id") & (2**64 - 1)).cast(pl.UInt64) ^ _PATH_HASH
_STORED_LEAF_HASH = pl.col("doc_id").hash(1) ^ _PATH_HASH
"""The same, from a `doc_id`."""
_BITS_A_LEAF = 32
_FEW = 100
"""So few ids rule out whole row groups, by their range."""
_WORDS = ("path", "status", "target_type", "observed_type")
_VALUES = ("doc_id", *_WORDS, "target_value", "observed_value")


def among(hashes: Iterable[pl.Series], count: int) -> pl.Expr:
    """A Bloom filter. It passes the leaves with one of `count` hashes, and at most 3% of others."""
    if not count:
        return pl.lit(False)
    mask = (1 << (_BITS_A_LEAF * count).bit_length()) - 1
    bits = pl.repeat(False, mask + 1, eager=True)
    for some in hashes:
        bits.scatter(some & mask, True)
    return (_STORED_LEAF_HASH & mask).map_batches(bits.gather, pl.Boolean, is_elementwise=True)


def tonights_leaves(run: Run, was_open: pl.Expr) -> Iterator[pl.DataFrame]:
    """Yields the rows that deviate or are waived, those that did or were, and a few more."""
    keep = IS_OPEN_OR_WAIVED | was_open
    if run.manifest and any(rules.expect for rules in run.manifest.rule_layers()):
        keep |= pl.col("expected").is_not_null() & IS_NUMBERED

    @cache
    def paths_of_the_fleet() -> pl.DataFrame:
        return pl.concat(run_frames(run, PATHS, lambda paths: paths.select("path")))

    def leaves_of(file: str, ids: pl.Series) -> pl.DataFrame:
        if run.manifest and run.manifest.only_deviations:
            return paths_of_the_fleet()
        is_theirs = pl.col("doc_id").is_in(ids.implode())
        return run_file_rows(
            run, file, LEAVES, lambda all_: all_.select("doc_id", "path").filter(is_theirs)
        )

    for file in run.files_of(LEAVES.name):
        rows = conformed(
            run_file_rows(run, file, LEAVES, lambda leaves: leaves.filter(keep)), LEAVES
        )
        yield rows.with_columns(part_depths(rows, partial(leaves_of, file)))


def expectations_met(run: Run, was_open: pl.Expr) -> Iterator[pl.DataFrame]:
    """Yields what `--only-deviations` kept of the rows that it left out."""
    yield no_rows(EXPECTATIONS_MET)
    if run.manifest and run.manifest.only_deviations:
        for rows in run_frames(
            run, EXPECTATIONS_MET, lambda met: met.filter(was_open | IS_NUMBERED)
        ):
            yield conformed(rows, EXPECTATIONS_MET)


def look_back(new: Partitions, snapshot: Snapshot) -> tuple[Partitions, list[date]]:
    """Returns what each new deviation was on the date `seen_before`, and a few other rows.

    The state has no rows in tolerance, so these come from that date's leaves, unless it is pruned
    or damaged. Also returns the dates that were read and left out no leaf.
    """
    counts = pl.concat(rows.group_by("seen_before").len() for rows in new.columns("seen_before"))
    wanted = dict(counts.group_by("seen_before").sum().iter_rows())
    with_every_leaf: list[date] = []

    def earlier_rows() -> Iterator[pl.DataFrame]:
        yield no_rows(LEAVES).select(*_VALUES, seen_before=pl.lit(None, pl.Date))
        for run in (run for run in snapshot.runs if run.run_date in wanted):
            parts = (rows.filter(seen_before=run.run_date) for rows in new)
            if wanted[run.run_date] > _FEW:
                keep = among((rows["hash"] for rows in parts), wanted[run.run_date])
            else:
                keep = pl.col("doc_id").is_in(pl.concat(parts)["doc_id"].to_list())
            with unless_damaged(snapshot):
                manifest = run.require_whole()
                yield from _values(run, keep)
                with_every_leaf.extend([] if manifest.only_deviations else [run.run_date])

    return new.dealt(earlier_rows()), with_every_leaf


def _values(run: Run, keep: pl.Expr) -> Iterator[pl.DataFrame]:
    def query(leaves: pl.LazyFrame) -> pl.LazyFrame:
        rows = leaves.filter(keep, ~pl.col("deviates"))
        return rows.select(*_VALUES, seen_before=pl.lit(run.run_date))

    words = pl.col(_WORDS).cast(pl.Categorical)
    return (rows.with_columns(words) for rows in run_frames(run, LEAVES, query))


def with_targets(run: Run, targets: pl.DataFrame, *, if_met: bool) -> Iterator[pl.DataFrame]:
    """Takes each `problem_id` with a `path` and `target_value`. Yields the ids that have them."""
    keep = pl.col("path").is_in(targets["path"].implode())
    keep &= pl.col("target_value").is_in(targets["target_value"].implode())

    def query(leaves: pl.LazyFrame) -> pl.LazyFrame:
        rows = leaves.filter(keep, (pl.col("status") == "in_tolerance") if if_met else True)
        return rows.join(targets.lazy(), ["path", "target_value"]).select("doc_id", "problem_id")

    return run_frames(run, LEAVES, query)


def peer_targets(run: Run, by: Sequence[str], rows: pl.DataFrame) -> pl.DataFrame:
    """Takes each `device` and `path` with the device's `labels`, and adds what `peer_paths` says.

    Secret labels, and the numbers of secret elements, fall together. The least settled row counts.
    """
    keys = {f"label {name}": pl.col("labels").map.get(name) for name in by}
    keys["unnumbered"] = UNNUMBERED_PATH
    wanted = rows.select("device", "path", **keys)

    def query(paths: pl.LazyFrame) -> pl.LazyFrame:
        paths = paths.filter(UNNUMBERED_PATH.is_in(wanted["unnumbered"].unique().implode()))
        paths = paths.with_columns(**keys).drop("labels", "path")
        return paths.join(wanted.lazy(), list(keys), "semi")

    agreed, is_held = pl.col("agreed"), pl.col("held_since").is_not_null()
    is_alone = pl.len() == 1
    targets = pl.concat(run_frames(run, PEER_PATHS, query)).group_by(list(keys))
    targets_of_groups = targets.agg(
        asks_nothing=(agreed == "nothing").any(),
        asks_presence=(agreed == "present").any() & (agreed != "nothing").all(),
        peers=pl.when(is_alone).then(pl.col("devices").filter(~is_held).min()),
        agreeing=pl.when(is_alone).then(pl.col("agreeing").min()),
        last_agreed=pl.col("last_agreed").filter(is_held).min(),
        target_change=pl.col("change").max().cast(pl.Categorical),
        accepted=pl.col("waiver").min().cast(pl.Categorical),
        # Releases before 0.11 held no target, and wrote no such date.
        held_nothing=pl.col("last_agreed").count() == 0,
    )
    return wanted.join(targets_of_groups, list(keys)).drop(list(keys))


@contextmanager
def unless_damaged(snapshot: Snapshot) -> Iterator[None]:
    """The block reads an earlier date. If that is damaged, the step does without it."""
    try:
        yield
    except DamagedDateError:
        if snapshot.is_outdated():
            raise
