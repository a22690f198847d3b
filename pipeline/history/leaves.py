"""Reads the few leaves that a step needs, and joins tonight's with the drift so far.

In a joined row, the columns of the device's last sighting start with `previous_`.

A subtree is an object or element that is wholly missing or unexpected. A report has rows only for
leaves, so `/memory/a3` is missing if all the leaves that the device has below it are missing.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import date
from functools import cache, partial
from itertools import count

import polars as pl

from pipeline.history.frames import (
    Partitions,
    cast_to_table,
    empty_frame,
    read_run_file,
    read_run_table,
)
from pipeline.history.snapshot import Run, Snapshot
from pipeline.report.format import DamagedDateError
from pipeline.report.tables import EXPECTATIONS_MET, LEAVES, PATHS, PEER_PATHS

KEY = ["device", "path"]

_IS_ONE_SIDED = pl.col("status").is_in(["missing_in_observed", "unexpected_in_observed"])
_PATH = pl.col("path").cast(pl.String)
SUBTREE_PATH = _PATH.str.split("/").list.head(pl.col("part_depth") + 1).list.join("/")
"""The path of a row's subtree. Only its depth is stored, as a path may have to be masked later."""
IS_OPEN_OR_WAIVED = pl.col("deviates") | pl.col("waiver").is_not_null()
IS_NUMBERED = _PATH.str.contains("/~#", literal=True)
"""Whether the path has an element whose name is secret, and is replaced by a number like `~#2`."""
_UNNUMBERED_PATH = _PATH.str.replace_all("/~#[0-9]+", "/~#")
"""The path without the numbers of secret elements, as each run gives out its own."""
FIRST_SEGMENT = _PATH.str.extract("^/([^/]*)").fill_null("")
"""The first segment of the path. A later one may be a secret name, which masking changes."""

_PATH_HASH = _PATH.hash(2)
LEAF_HASH = (pl.col("id") & (2**64 - 1)).cast(pl.UInt64) ^ _PATH_HASH
_STORED_LEAF_HASH = pl.col("doc_id").hash(1) ^ _PATH_HASH
"""`LEAF_HASH` for a row that has a `doc_id` in place of an `id`."""
_BLOOM_BITS_PER_LEAF = 32
_MAX_IDS_TO_LIST = 100
"""A list of so few ids beats a Bloom filter, as their range rules out whole row groups."""
_CATEGORIES = ("path", "status", "target_type", "observed_type")
_VALUE_COLUMNS = ("doc_id", *_CATEGORIES, "target_value", "observed_value")
_CARRIED_COLUMNS = (
    *("status", "deviates", "target_type", "target_value", "observed_type", "observed_value"),
    *("delta", "allowed", "rule", "expected", "severity", "waiver", "size", "last_deviated"),
    *("since", "runs", "may_be_older", "problem_id", "opened_by", "label_names", "elements"),
    "part_depth",
)
_PEER_COLUMNS = {
    **dict.fromkeys(("asks_nothing", "asks_presence", "held_nothing"), pl.Boolean()),
    **dict.fromkeys(("peers", "agreeing"), pl.Int64()),
    "last_agreed": pl.Date(),
    **dict.fromkeys(("target_change", "accepted"), pl.Categorical()),
}


def bloom_filter(hashes: Iterable[pl.Series], count: int) -> pl.Expr:
    """Returns a filter that passes leaves with one of `count` hashes, and up to 3% of others."""
    if not count:
        return pl.lit(False)
    mask = (1 << (_BLOOM_BITS_PER_LEAF * count).bit_length()) - 1
    bits = pl.repeat(False, mask + 1, eager=True)
    for batch in hashes:
        bits.scatter(batch & mask, True)
    return (_STORED_LEAF_HASH & mask).map_batches(bits.gather, pl.Boolean, is_elementwise=True)


def read_leaves(run: Run, was_open: pl.Expr) -> Iterator[pl.DataFrame]:
    """Yields the rows that deviate or are waived, tonight or in the state, and a few more."""
    keep = IS_OPEN_OR_WAIVED | was_open
    if run.manifest and any(rules.expect for rules in run.manifest.rules_and_overrides()):
        keep |= pl.col("expected").is_not_null() & IS_NUMBERED

    @cache
    def fleet_paths() -> pl.DataFrame:
        return pl.concat(read_run_table(run, PATHS, lambda paths: paths.select("path")))

    def leaves_of(file: str, ids: pl.Series) -> pl.DataFrame:
        if run.manifest and run.manifest.only_deviations:
            return fleet_paths()
        is_wanted = pl.col("doc_id").is_in(ids.implode())
        return read_run_file(
            run, file, LEAVES, lambda all_: all_.select("doc_id", "path").filter(is_wanted)
        )

    for file in run.files_of(LEAVES.name):
        rows = read_run_file(run, file, LEAVES, lambda leaves: leaves.filter(keep))
        rows = cast_to_table(rows, LEAVES)
        yield rows.with_columns(_find_subtree_depths(rows, partial(leaves_of, file)))


def _find_subtree_depths(
    rows: pl.DataFrame, leaves_of: Callable[[pl.Series], pl.DataFrame]
) -> pl.Series:
    """Returns each row's `part_depth`: 2 for the leaves of `/memory/a3`, if that is a subtree.

    `leaves_of` takes some ids, and returns the `doc_id` and `path` of all their leaves. If it can
    only give all the paths of the fleet, fewer subtrees are found, but no wrong one.
    """
    depths = pl.repeat(None, len(rows), dtype=pl.Int64, eager=True).alias("part_depth")
    pending = rows["doc_id", "path", "status"].with_row_index("row").filter(_IS_ONE_SIDED)
    pending, leaves = pending.with_columns(outer_size=pl.lit(None, pl.UInt32)), None
    for depth in count(1):
        subtree = _PATH.str.extract(f"^((?:/[^/]*){{{depth}}})/")
        pending = pending.with_columns(subtree=subtree).drop_nulls("subtree")
        pending = pending.with_columns(pl.len().over("doc_id", "subtree", "status").alias("len"))
        # A deeper subtree wins only if it has all the same leaves, as its path is more exact.
        has_same_leaves = (pl.col("len") == pl.col("outer_size")).fill_null(True)
        pending = pending.filter(pl.col("len") > 1, has_same_leaves)
        if pending.is_empty():
            break
        leaves = leaves_of(pending["doc_id"].unique()) if leaves is None else leaves
        key = ["doc_id", "subtree"] if "doc_id" in leaves else ["subtree"]
        leaves = leaves.with_columns(subtree=subtree).join(pending, key, "semi")
        sizes = leaves.group_by(key).len().with_columns(outer_size="len")
        pending = pending.drop("outer_size")
        pending = pending.join(sizes, [*key, "len"], "left", maintain_order="left")
        depths.scatter(pending.drop_nulls("outer_size")["row"], depth)
    return depths


def read_expectations_met(run: Run, was_open: pl.Expr) -> Iterator[pl.DataFrame]:
    """Yields the met expectations that `--only-deviations` keeps in place of their leaves."""
    yield empty_frame(EXPECTATIONS_MET)
    if run.manifest and run.manifest.only_deviations:
        keep = was_open | IS_NUMBERED
        for rows in read_run_table(run, EXPECTATIONS_MET, lambda met: met.filter(keep)):
            yield cast_to_table(rows, EXPECTATIONS_MET)


def read_last_values(new: Partitions, snapshot: Snapshot) -> tuple[Partitions, list[date]]:
    """Returns what each new deviation was on the date `seen_before`, and a few other rows.

    The state has no rows in tolerance, so these come from that date's leaves, unless it is pruned
    or damaged. Also returns the dates that were read and left out no leaf.
    """
    counts = pl.concat(rows.group_by("seen_before").len() for rows in new.columns("seen_before"))
    wanted = dict(counts.group_by("seen_before").sum().iter_rows())
    with_every_leaf: list[date] = []

    def earlier_rows() -> Iterator[pl.DataFrame]:
        yield empty_frame(LEAVES).select(*_VALUE_COLUMNS, seen_before=pl.lit(None, pl.Date))
        for run in (run for run in snapshot.runs if run.run_date in wanted):
            partitions = (rows.filter(seen_before=run.run_date) for rows in new)
            if wanted[run.run_date] > _MAX_IDS_TO_LIST:
                keep = bloom_filter((rows["hash"] for rows in partitions), wanted[run.run_date])
            else:
                keep = pl.col("doc_id").is_in(pl.concat(partitions)["doc_id"].to_list())
            with skip_if_damaged(snapshot):
                manifest = run.require_intact()
                yield from _read_values(run, keep)
                with_every_leaf.extend([] if manifest.only_deviations else [run.run_date])

    return new.partition_like(earlier_rows()), with_every_leaf


def _read_values(run: Run, keep: pl.Expr) -> Iterator[pl.DataFrame]:
    def query(leaves: pl.LazyFrame) -> pl.LazyFrame:
        rows = leaves.filter(keep, ~pl.col("deviates"))
        return rows.select(*_VALUE_COLUMNS, seen_before=pl.lit(run.run_date))

    categories = pl.col(_CATEGORIES).cast(pl.Categorical)
    return (rows.with_columns(categories) for rows in read_run_table(run, LEAVES, query))


def find_target_holders(
    run: Run, targets: pl.DataFrame, *, only_met: bool
) -> Iterator[pl.DataFrame]:
    """Yields the ids that have a problem's `target_value` at its `path`, with the `problem_id`."""
    keep = pl.col("path").is_in(targets["path"].implode())
    keep &= pl.col("target_value").is_in(targets["target_value"].implode())

    def query(leaves: pl.LazyFrame) -> pl.LazyFrame:
        rows = leaves.filter(keep, (pl.col("status") == "in_tolerance") if only_met else True)
        return rows.join(targets.lazy(), ["path", "target_value"]).select("doc_id", "problem_id")

    return read_run_table(run, LEAVES, query)


def _read_peer_targets(run: Run, by: Sequence[str], rows: pl.DataFrame) -> pl.DataFrame:
    """Takes each `device` and `path` with the device's `labels`, and adds what `peer_paths` says.

    Masked labels and numbered elements can match several rows. The least certain of those counts.
    """
    keys = {f"label {name}": pl.col("labels").map.get(name) for name in by}
    keys["unnumbered"] = _UNNUMBERED_PATH
    wanted = rows.select("device", "path", **keys)

    def query(paths: pl.LazyFrame) -> pl.LazyFrame:
        paths = paths.filter(_UNNUMBERED_PATH.is_in(wanted["unnumbered"].unique().implode()))
        paths = paths.with_columns(**keys).drop("labels", "path")
        return paths.join(wanted.lazy(), list(keys), "semi")

    agreed, is_held = pl.col("agreed"), pl.col("held_since").is_not_null()
    is_alone = pl.len() == 1
    targets = pl.concat(read_run_table(run, PEER_PATHS, query)).group_by(list(keys))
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
def skip_if_damaged(snapshot: Snapshot) -> Iterator[None]:
    """Skips the rest of a block that reads an earlier date, if that date is damaged."""
    try:
        yield
    except DamagedDateError:
        if snapshot.is_outdated():
            raise


def join_with_earlier(
    leaves: pl.DataFrame, carried: pl.DataFrame, last_values: pl.DataFrame, devices: pl.DataFrame
) -> pl.DataFrame:
    earlier = carried.select(*KEY, *_CARRIED_COLUMNS)
    if len(last_values):
        is_of_its_date = devices["seen_before"][last_values["device"]] == last_values["seen_before"]
        found = last_values.filter(is_of_its_date).drop("seen_before").join(earlier, KEY, "anti")
        earlier = pl.concat([earlier, found], how="diagonal")
    earlier = earlier.rename({name: f"previous_{name}" for name in _CARRIED_COLUMNS})
    joined = (
        _full_join(leaves, earlier)
        if len(earlier)
        else left_join(leaves, earlier).filter(IS_OPEN_OR_WAIVED)
    )
    return joined.with_columns(
        *devices["seen_before", "was_gone", "has_same_rules"][joined["device"]],
        has_same_target=_are_same(joined, "target", "previous_target"),
        has_same_observed=_are_same(joined, "observed", "previous_observed"),
        has_same_sides=_are_same(joined, "target", "observed"),
    )


def with_peer_targets(joined: pl.DataFrame, devices: pl.DataFrame, run: Run) -> pl.DataFrame:
    if not (run.manifest and run.manifest.peers):
        return joined.with_columns(
            pl.lit(None, type_).alias(name) for name, type_ in _PEER_COLUMNS.items()
        )
    rows = joined[KEY].with_columns(devices["labels"][joined["device"]])
    return left_join(joined, _read_peer_targets(run, run.manifest.peers.by, rows))


def renumber_secret_elements(carried: pl.DataFrame, leaves: pl.DataFrame) -> pl.DataFrame:
    """Gives a deviation in a secret array the number that its element has tonight.

    If as many deviate as before, they are paired in order: `~#2` and `~#3` may now be `~#3` and
    `~#4`. Else those whose number still deviates stay, and the rest pair up by their status.
    """
    if not carried["path"].unique().to_frame().select(IS_NUMBERED.any()).item():
        return carried
    both = pl.concat(
        rows.filter("deviates", IS_NUMBERED).select(
            *KEY, "status", array=_UNNUMBERED_PATH, side=pl.lit(side)
        )
        for side, rows in ((-1, carried), (1, leaves))
    )
    are_as_many = pl.col("side").sum().over("device", "array") == 0
    numbers = _PATH.str.extract_all("/~#[0-9]+").list.eval(pl.element().str.slice(3).str.zfill(20))
    pairing = ["device", "array", "kind"]
    both = (
        both.with_columns(kind=pl.when(~are_as_many).then("status"))
        .filter(pl.col("kind").is_null() | (pl.len().over(KEY) == 1))
        .sort("status", numbers.list.join("/"))
        .with_columns(nth=pl.int_range(pl.len()).over(*pairing, "side"))
    )
    moves = both.filter(side=-1).join(both.filter(side=1), [*pairing, "nth"], nulls_equal=True)
    renamed = left_join(carried, moves.select(*KEY, new_path="path_right"))
    renamed = renamed.with_columns(path=pl.coalesce("new_path", "path")).drop("new_path")
    # A waived row may have had the number that a deviation now takes.
    return renamed.filter(pl.col("deviates") | (pl.len().over(KEY) == 1))


def with_elements(joined: pl.DataFrame, leaves: pl.DataFrame, met: pl.DataFrame) -> pl.DataFrame:
    """Adds how many `elements` of a secret array report the value that an expectation is about.

    If an element goes, the next takes its number. So a row that passes is then no proof of repair.
    """
    if not (joined["expected"].count() or joined["previous_expected"].count()):
        return joined.with_columns(elements=pl.lit(None, pl.Int64))
    reported = leaves.drop_nulls(["expected", "observed_type"])[KEY]
    numbered = pl.concat([reported, met[KEY]]).filter(IS_NUMBERED)
    counts = numbered.group_by("device", array=_UNNUMBERED_PATH).agg(
        elements=pl.len().cast(pl.Int64)
    )
    rows = joined.with_columns(array=pl.when(IS_NUMBERED).then(_UNNUMBERED_PATH))
    return left_join(rows, counts, ["device", "array"]).drop("array")


def left_join(rows: pl.DataFrame, other: pl.DataFrame, key: Sequence[str] = KEY) -> pl.DataFrame:
    """Joins in the order of `rows`, with nulls equal. An empty `other` only adds null columns."""
    if len(other):
        return rows.join(other, key, "left", nulls_equal=True, maintain_order="left")
    types = {name: type_ for name, type_ in other.schema.items() if name not in key}
    return rows.with_columns(pl.lit(None, type_).alias(name) for name, type_ in types.items())


def _full_join(leaves: pl.DataFrame, earlier: pl.DataFrame) -> pl.DataFrame:
    """Joins row numbers first, and copies only the rows that deviate, deviated or are waived."""
    key = pl.col("device").cast(pl.UInt64) * 2**32 + pl.col("path").to_physical()
    row = pl.int_range(pl.len(), dtype=pl.UInt32)
    rows = leaves.select(key=key, row=row, matters=IS_OPEN_OR_WAIVED).join(
        earlier.select(key=key, previous_row=row), "key", "left", maintain_order="left"
    )
    deviated = earlier["previous_deviates"].fill_null(False)
    has_no_row = deviated.clone().scatter(rows["previous_row"].drop_nulls(), False)
    rows = rows.filter(rows["matters"] | deviated[rows["previous_row"]])
    only_before = has_no_row.arg_true().to_frame("previous_row")
    rows = pl.concat([rows, only_before], how="diagonal", rechunk=True)
    tonight, before = leaves[rows["row"]], earlier[rows["previous_row"]]
    keys = (tonight[name].fill_null(before[name]) for name in KEY)
    return tonight.hstack(before.drop(KEY)).with_columns(keys)


def _are_same(rows: pl.DataFrame, one: str, other: str) -> pl.Series:
    """Compares two sides, such as `target`. 4.0 is 4, "4" is not, and absent equals absent."""
    texts = rows[f"{one}_value"], rows[f"{other}_value"]
    is_of_one_type = rows[f"{one}_type"].eq_missing(rows[f"{other}_type"])
    are_same = texts[0].eq_missing(texts[1]) & (is_of_one_type | texts[0].is_null())
    are_other_numbers = ~are_same & is_of_one_type & (rows[f"{one}_type"] == "number")
    ends_in_zero = texts[0].str.ends_with("0") | texts[1].str.ends_with("0")
    row = (are_other_numbers & ends_in_zero).arg_true()
    if row.is_empty():
        return are_same
    first, second = (text[row].str.replace(r"\.0+$|(\.[0-9]*[1-9])0+$", "${1}") for text in texts)
    return are_same.scatter(row, first == second)
