"""Gives each new deviation its problem, by the rules of `docs/problems.md`.

Each rule is a pass or two over the partitions of the devices. What it finds out about the whole
fleet is a small table, which the next pass joins.
"""

import hashlib
from collections.abc import Iterator
from datetime import date

import polars as pl

from pipeline.history.frames import COUNT, ONE, Partitions, first_that_holds
from pipeline.history.kinds import DEVIATION, Unsettled, is_most
from pipeline.history.leaves import FIRST_KEY, KEY, left_join
from pipeline.history.tables import MANY, MILD

_CAUSES = ("target", "peers", "device", "rules", "waiver")
_OWNER = ["device", "is_move"]
"""A device's moved targets and its faults never go together."""


def cluster(deviations: Unsettled, ids: Partitions) -> Iterator[pl.DataFrame]:
    """Yields each partition's deviations, with the `problem_id` that they join or a `bundle`."""
    returned, loose, leaves_of_parts, typical = deviations
    kinds = _tonights_kinds(loose, ids, typical)
    numbered = loose.like(
        left_join(rows, kinds["kind", "number"], ["kind"]).drop("kind", "size", "has_value")
        for rows in loose.drain()
    )
    kinds = _with_bundles(kinds, _leaders(numbered, kinds["devices"]))
    bundled = numbered.like(_bundled(rows, kinds) for rows in numbered.drain())
    members = (
        rows.filter(~pl.col("is_taken_along")).with_columns(ONE)
        for rows in bundled.columns("bundle", "number", "moved_from", "is_taken_along")
    )
    bundles = bundled.totals(members, ["bundle", "number"], COUNT.sum(), pl.col("moved_from").max())
    joins = _joins(bundles.with_columns(kinds["kind"][bundles["number"]]), typical)
    for rows, back, leaves in zip(bundled.drain(), returned, leaves_of_parts, strict=True):
        gains = left_join(rows, joins, ["bundle"]).select(
            *DEVIATION,
            bundle="leader",
            problem_id=pl.coalesce("joined", "problem_id"),
            is_gain=True,
        )
        rows = pl.concat([gains, back], how="diagonal")
        yield pl.concat([rows, rows.join(leaves, "row").with_columns(row="leaf").drop("leaf")])


def _tonights_kinds(loose: Partitions, ids: Partitions, typical: pl.DataFrame) -> pl.DataFrame:
    """Numbers them from the narrowest to the widest, in an order that no hash decides."""
    columns = "kind", *KEY, "size", "has_value"
    rows = (
        rows.with_columns(ONE, devices["doc_id"][rows["device"]])
        for rows, devices in zip(loose.columns(*columns), ids.columns("doc_id"), strict=True)
    )
    facts = COUNT.sum(), pl.col("size", "doc_id").min(), pl.col("path", "has_value").first()
    is_widespread = (COUNT > 1) | pl.col("kind").is_in(typical["kind"].implode())
    path = pl.col("path").cast(pl.String)
    return (
        loose.totals(rows, ["kind"], *facts)
        .sort("count", path, "doc_id")
        .with_row_index("number")
        .select(
            *("number", "kind", "has_value"),
            devices="count",
            is_noise=(pl.col("size") < MILD).fill_null(False) & is_widespread,
            parent=path.str.replace("/[^/]*$", "").hash(),
        )
    )


def _leaders(rows: Partitions, width: pl.Series) -> pl.Series:
    """Returns for each kind the widest on nearly the same devices, by any chain of kinds.

    Comparing all kinds would be quadratic. So each device names, for each of its kinds, its widest
    one that is at most a quarter wider. A kind is compared with those that a fifth name.
    """
    last_in_reach = width.search_sorted(width + width // 4, "right") - 1
    owner = (2 * pl.col("device").cast(pl.UInt64) + pl.col("is_move")) * len(width)

    def memberships() -> Iterator[pl.DataFrame]:
        """A `slot` stands for a device and a kind, so that a device's kinds lie in order."""
        for part in rows.columns(*_OWNER, "number"):
            part = part.filter(width[part["number"]] > 1)
            yield part.select("number", owner=owner, slot=owner + pl.col("number")).sort("slot")

    def named(part: pl.DataFrame) -> pl.DataFrame:
        reach = part["owner"] + last_in_reach[part["number"]]
        leader = part["number"][part["slot"].search_sorted(reach, "right") - 1]
        return part.with_columns(ONE, leader=leader).filter(pl.col("leader") != pl.col("number"))

    pair, leader = ["number", "leader"], pl.int_range(len(width), dtype=pl.UInt32, eager=True)
    nominees = rows.totals(
        map(named, memberships()),
        pair,
        COUNT.sum(),
        then=lambda totals: totals.filter(5 * totals["count"] >= width[totals["number"]]),
    )[pair]
    if nominees.is_empty():
        return leader
    in_both = (
        part.join(nominees, "number")
        .filter((pl.col("owner") + pl.col("leader")).is_in(part["slot"].implode()))
        .with_columns(ONE)
        for part in memberships()
    )
    pairs = rows.totals(in_both, pair, COUNT.sum())
    pairs = pairs.filter(is_most(COUNT, pl.lit(width[pairs["leader"]])))
    pairs = pairs.group_by("number").agg(pl.col("leader").max())
    return _followed_to_the_end(leader.scatter(pairs["number"], pairs["leader"]))


def _followed_to_the_end(leader: pl.Series) -> pl.Series:
    """Takes the number of each one's leader, and returns that of the last in its chain.

    >>> _followed_to_the_end(pl.Series([1, 3, 2, 3])).to_list()
    [3, 3, 2, 3]
    """
    while not leader.equals(further := leader[leader]):
        leader = further
    return leader


def _with_bundles(kinds: pl.DataFrame, leaders: pl.Series) -> pl.DataFrame:
    """A kind that `is_rare` has no bundle of its own, as its deviations go by their devices."""
    is_narrow = pl.col("devices").max().over("leader") < MANY
    is_rare = is_narrow & ~pl.col("is_noise").all().over("leader")
    return kinds.with_columns(leader=leaders).select(
        "kind",
        "parent",
        bundle=pl.col("leader").hash(1),
        is_rare=is_rare,
        is_scattered=(pl.len().over("leader") == 1) & ~pl.col("has_value") & ~is_rare,
    )


def _bundled(rows: pl.DataFrame, kinds: pl.DataFrame) -> pl.DataFrame:
    """Adds the `bundle`. Devices with the same rare kinds share one, which is a hash of those.

    Two rare ones take along the scattered ones of their object. Else a replaced disk would lose its
    firmware to ten disks that have other odd versions.
    """
    rows = rows.hstack(kinds.drop("kind")[rows["number"]])
    rare = rows.filter("is_rare").select(
        *_OWNER,
        "parent",
        own=pl.col("number").hash(2).bitwise_xor().over(_OWNER),
    )
    objects = rare.group_by(*_OWNER, "parent").agg(pl.col("own").first(), rare_ones=pl.len())
    rows = left_join(rows, objects, [*_OWNER, "parent"])
    is_taken_along = pl.col("is_scattered") & (pl.col("rare_ones").fill_null(0) >= 2)
    return rows.select(
        *(*DEVIATION, "problem_id", "number", "moved_from"),
        is_taken_along=is_taken_along,
        bundle=pl.when(pl.col("is_rare") | is_taken_along).then("own").otherwise("bundle"),
    )


def _joins(bundles: pl.DataFrame, typical: pl.DataFrame) -> pl.DataFrame:
    """Takes each bundle's kinds. Returns the problem that it has `joined`, or else its `leader`.

    Both are found in one way: over half of the paths of each have the same kind. Only a rare kind
    is in several bundles, and then in under ten, so the pairs stay few.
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
        bundles.join(pl.concat([typical, rivals], how="diagonal"), "kind")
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
    leader = _followed_to_the_end(best["leader"].fill_null(best["rank"]))
    return best.select("bundle", leader=leader, joined=best["problem_id"][leader])


def new_problems(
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
        ids.totals(opening, [*key, "path", "status"], sums, pl.col("doc_id").min())
        .sort("doc_id", path)
        .group_by(key, maintain_order=True)
        .agg(sums, pl.col("doc_id", "path", "status").first())
    )
    texts = opened.select(pl.concat_str("doc_id", FIRST_KEY, "status").cast(pl.Binary)).to_series()
    hashes = [hashlib.md5(text, usedforsecurity=False).hexdigest()[:4] for text in texts]
    name = pl.col("name")
    twin = name.cum_count().over("name")
    new_id = pl.when(twin == 1).then(name).otherwise(pl.format("{}-{}", name, twin))
    return opened.with_columns(
        name=f"P{run_date:%y%m%d}-" + pl.Series(hashes, dtype=pl.String)
    ).select(
        "bundle",
        pl.coalesce("problem_id", new_id.cast(pl.Categorical)),
        cause=first_that_holds([(is_most(pl.col(cause), COUNT), cause) for cause in _CAUSES]),
    )
