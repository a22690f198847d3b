"""Gives each new deviation its problem, by the rules of `docs/problems.md`.

Each rule is a pass or two over the partitions. A pass leaves a small table for the next to join.
"""

import hashlib
from collections.abc import Iterator
from datetime import date

import polars as pl

from pipeline.history.frames import COUNT, ONE, Partitions, case_when
from pipeline.history.kinds import DEVIATION_COLUMNS, Candidates, is_most
from pipeline.history.leaves import FIRST_SEGMENT, KEY, left_join
from pipeline.history.tables import MANY_DEVICES, MILD_FACTOR

_CAUSES = ("target", "peers", "device", "rules", "waiver")
_OWNER = ["device", "is_move"]
"""Groups a device's deviations. Its moved targets and its faults never share a bundle."""


def cluster_deviations(candidates: Candidates, ids: Partitions) -> Iterator[pl.DataFrame]:
    """Yields each partition's deviations, with the `problem_id` that they join or a `bundle`."""
    returning, unassigned, subtree_leaves, problem_kinds = candidates
    kinds = _number_kinds(unassigned, ids, problem_kinds)
    numbered = unassigned.new_like(
        left_join(rows, kinds["kind", "number"], ["kind"]).drop("kind", "size", "has_value")
        for rows in unassigned.drain()
    )
    kinds = _with_bundles(kinds, _find_leaders(numbered, kinds["devices"]))
    bundled = numbered.new_like(_assign_bundles(rows, kinds) for rows in numbered.drain())
    members = (
        rows.filter(~pl.col("is_taken_along")).with_columns(ONE)
        for rows in bundled.columns("bundle", "number", "moved_from", "is_taken_along")
    )
    aggregates = COUNT.sum(), pl.col("moved_from").max()
    bundles = bundled.aggregate(members, ["bundle", "number"], *aggregates)
    joins = _match_bundles(bundles.with_columns(kinds["kind"][bundles["number"]]), problem_kinds)
    for rows, back, leaves in zip(bundled.drain(), returning, subtree_leaves, strict=True):
        gains = left_join(rows, joins, ["bundle"]).select(
            *DEVIATION_COLUMNS,
            bundle="leader",
            problem_id=pl.coalesce("joined", "problem_id"),
            is_gain=True,
        )
        rows = pl.concat([gains, back], how="diagonal")
        yield pl.concat([rows, rows.join(leaves, "row").with_columns(row="leaf").drop("leaf")])


def _number_kinds(
    unassigned: Partitions, ids: Partitions, problem_kinds: pl.DataFrame
) -> pl.DataFrame:
    """Numbers tonight's kinds from the fewest devices to the most. No hash decides the order."""
    columns = "kind", *KEY, "size", "has_value"
    rows = (
        rows.with_columns(ONE, devices["doc_id"][rows["device"]])
        for rows, devices in zip(unassigned.columns(*columns), ids.columns("doc_id"), strict=True)
    )
    aggregates = COUNT.sum(), pl.col("size", "doc_id").min(), pl.col("path", "has_value").first()
    is_widespread = (COUNT > 1) | pl.col("kind").is_in(problem_kinds["kind"].implode())
    path = pl.col("path").cast(pl.String)
    return (
        unassigned.aggregate(rows, ["kind"], *aggregates)
        .sort("count", path, "doc_id")
        .with_row_index("number")
        .select(
            *("number", "kind", "has_value"),
            devices="count",
            is_noise=(pl.col("size") < MILD_FACTOR).fill_null(False) & is_widespread,
            parent=path.str.replace("/[^/]*$", "").hash(),
        )
    )


def _find_leaders(rows: Partitions, width: pl.Series) -> pl.Series:
    """Returns each kind's leader: the widest kind on nearly the same devices, directly or not.

    A kind's `width` is its number of devices. Comparing all kinds would be quadratic. So for each
    of its kinds, a device nominates its widest kind that is at most a quarter wider. A kind is then
    compared only with the kinds that a fifth of its devices nominate.
    """
    last_in_reach = width.search_sorted(width + width // 4, "right") - 1
    owner = (2 * pl.col("device").cast(pl.UInt64) + pl.col("is_move")) * len(width)

    def memberships() -> Iterator[pl.DataFrame]:
        """Yields each device's kinds, sorted by a `position` that encodes device and kind."""
        for frame in rows.columns(*_OWNER, "number"):
            frame = frame.filter(width[frame["number"]] > 1)
            frame = frame.select("number", owner=owner, position=owner + pl.col("number"))
            yield frame.sort("position")

    def nominate(frame: pl.DataFrame) -> pl.DataFrame:
        reach = frame["owner"] + last_in_reach[frame["number"]]
        leader = frame["number"][frame["position"].search_sorted(reach, "right") - 1]
        return frame.with_columns(ONE, leader=leader).filter(pl.col("leader") != pl.col("number"))

    pair, leader = ["number", "leader"], pl.int_range(len(width), dtype=pl.UInt32, eager=True)
    nominees = rows.aggregate(
        map(nominate, memberships()),
        pair,
        COUNT.sum(),
        finish=lambda totals: totals.filter(5 * totals["count"] >= width[totals["number"]]),
    )[pair]
    if nominees.is_empty():
        return leader
    in_both = (
        frame.join(nominees, "number")
        .filter((pl.col("owner") + pl.col("leader")).is_in(frame["position"].implode()))
        .with_columns(ONE)
        for frame in memberships()
    )
    pairs = rows.aggregate(in_both, pair, COUNT.sum())
    pairs = pairs.filter(is_most(COUNT, pl.lit(width[pairs["leader"]])))
    pairs = pairs.group_by("number").agg(pl.col("leader").max())
    return _resolve_chains(leader.scatter(pairs["number"], pairs["leader"]))


def _resolve_chains(leader: pl.Series) -> pl.Series:
    """Takes the index of each item's leader, and returns the index of the last in its chain.

    >>> _resolve_chains(pl.Series([1, 3, 2, 3])).to_list()
    [3, 3, 2, 3]
    """
    while not leader.equals(further := leader[leader]):
        leader = further
    return leader


def _with_bundles(kinds: pl.DataFrame, leaders: pl.Series) -> pl.DataFrame:
    """Gives each kind its leader's `bundle`. A kind that `is_rare` is bundled by device later."""
    is_narrow = pl.col("devices").max().over("leader") < MANY_DEVICES
    is_rare = is_narrow & ~pl.col("is_noise").all().over("leader")
    return kinds.with_columns(leader=leaders).select(
        "kind",
        "parent",
        bundle=pl.col("leader").hash(1),
        is_rare=is_rare,
        is_scattered=(pl.len().over("leader") == 1) & ~pl.col("has_value") & ~is_rare,
    )


def _assign_bundles(rows: pl.DataFrame, kinds: pl.DataFrame) -> pl.DataFrame:
    """Adds each deviation's `bundle`. Devices with the same rare kinds share a hash of those.

    Two rare kinds take along the scattered kinds of their object. Otherwise a replaced disk would
    lose its firmware to ten disks that have other odd versions.
    """
    rows = rows.hstack(kinds.drop("kind")[rows["number"]])
    key, own_bundle = [*_OWNER, "parent"], pl.col("number").hash(2).bitwise_xor().over(_OWNER)
    rare = rows.filter("is_rare").select(*key, own_bundle=own_bundle)
    objects = rare.group_by(key).agg(pl.col("own_bundle").first(), rare_count=pl.len())
    rows = left_join(rows, objects, key)
    is_taken_along = pl.col("is_scattered") & (pl.col("rare_count").fill_null(0) >= 2)
    return rows.select(
        *(*DEVIATION_COLUMNS, "problem_id", "number", "moved_from"),
        is_taken_along=is_taken_along,
        bundle=pl.when(pl.col("is_rare") | is_taken_along).then("own_bundle").otherwise("bundle"),
    )


def _match_bundles(bundles: pl.DataFrame, problem_kinds: pl.DataFrame) -> pl.DataFrame:
    """Takes each bundle's kinds. Returns the problem that it has `joined`, or else its `leader`.

    A bundle matches a problem or a larger bundle if over half of the paths of each have the same
    kind. Only a rare kind is in several bundles, and then in under ten, so the pairs stay few.
    """
    order = pl.struct(COUNT.sum().over("bundle"), pl.col("number").max().over("bundle"), "bundle")
    bundles = bundles.select(
        *("bundle", "kind", pl.col("moved_from").max().over("bundle")),
        rank=order.rank("dense") - 1,
        own_paths=pl.len().over("bundle"),
    )
    rivals = bundles.select("kind", leader="rank", paths="own_paths", is_rollout=False)
    pair = ["bundle", "rank", "own_paths", "problem_id", "leader", "paths", "is_rollout", "opened"]
    shared = pl.col("shared")
    best = (
        bundles.join(pl.concat([problem_kinds, rivals], how="diagonal"), "kind")
        .filter((pl.col("opened") > pl.col("moved_from")).fill_null(True))
        .group_by(pair)
        .agg(COUNT.sum(), shared=pl.len())
        # A later stage of a rollout may move only some of its paths.
        .filter(
            2 * shared > pl.col("own_paths"), (2 * shared > pl.col("paths")) | pl.col("is_rollout")
        )
        .sort(
            "rank", -pl.col("leader").cast(pl.Int64), -shared.cast(pl.Int64), -COUNT, "problem_id"
        )
        .unique("rank", keep="first", maintain_order=True)
    )
    leader = _resolve_chains(best["leader"].fill_null(best["rank"]))
    return best.select("bundle", leader=leader, joined=best["problem_id"][leader])


def open_problems(
    assigned: Partitions, ids: Partitions, known: pl.Series, run_date: date
) -> pl.DataFrame:
    """Returns each problem that opens, with its `cause`. It has a `bundle` unless it is inherited.

    A new id is the date and a hash of the first deviation.
    """
    opening = (
        rows.filter(~pl.col("problem_id").is_in(known.implode()).fill_null(False)).with_columns(
            ONE,
            pl.when(pl.col("problem_id").is_null()).then("bundle"),
            *((pl.col("cause") == cause).alias(cause) for cause in _CAUSES),
            doc_id=pl.lit(devices["doc_id"]).gather("device"),
        )
        for rows, devices in zip(assigned, ids.columns("doc_id"), strict=True)
    )
    sums, path = pl.col("count", *_CAUSES).sum(), pl.col("path").cast(pl.String)
    key = ["bundle", "problem_id"]
    opened = (
        ids.aggregate(opening, [*key, "path", "status"], sums, pl.col("doc_id").min())
        .sort("doc_id", path)
        .group_by(key, maintain_order=True)
        .agg(sums, pl.col("doc_id", "path", "status").first())
    )
    first_deviation = pl.concat_str("doc_id", FIRST_SEGMENT, "status").cast(pl.Binary)
    texts = opened.select(first_deviation).to_series()
    hashes = [hashlib.md5(text, usedforsecurity=False).hexdigest()[:4] for text in texts]
    name = pl.col("name")
    occurrence = name.cum_count().over("name")
    new_id = pl.when(occurrence == 1).then(name).otherwise(pl.format("{}-{}", name, occurrence))
    return opened.with_columns(
        name=f"P{run_date:%y%m%d}-" + pl.Series(hashes, dtype=pl.String)
    ).select(
        "bundle",
        pl.coalesce("problem_id", new_id.cast(pl.Categorical)),
        cause=case_when([(is_most(pl.col(cause), COUNT), cause) for cause in _CAUSES]),
    )
