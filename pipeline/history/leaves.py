"""Finds the objects and elements that are all missing, or all unexpected. Each is a part.

A report has rows for leaves alone. So `/memory/a3` is missing if as many leaves below it are
missing as the device has there.

Picks out of a date's leaves, and out of earlier dates, the little that a step needs.

Joins tonight's leaves with the drift so far.

In a joined row, the columns of the device's last sighting start with `previous_`.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import date
from functools import cache, partial
from itertools import count

import polars as pl

from pipeline.history.frames import Partitions, conformed, no_rows, run_file_rows, run_frames
from pipeline.history.snapshot import Run, Snapshot
from pipeline.report.format import DamagedDateError
from pipeline.report.tables import EXPECTATIONS_MET, LEAVES, PATHS, PEER_PATHS

_IS_ONE_SIDED = pl.col("status").is_in(["missing_in_observed", "unexpected_in_observed"])
_PATH = pl.col("path").cast(pl.String)

PART = _PATH.str.split("/").list.head(pl.col("part_depth") + 1).list.join("/")
"""The part that a row lies in. Its depth is stored, as a path might have to be masked later."""


def part_depths(rows: pl.DataFrame, leaves_of: Callable[[pl.Series], pl.DataFrame]) -> pl.Series:
    """Returns the `part_depth` of each row: 2 for the leaves of `/memory/a3`, if that is a part.

    `leaves_of` takes some ids, and returns the `doc_id` and `path` of all their leaves. If it can
    only give all the paths of the fleet, fewer parts are found, but no wrong one.
    """
    depths = pl.repeat(None, len(rows), dtype=pl.Int64, eager=True).alias("part_depth")
    some = rows["doc_id", "path", "status"].with_row_index("row").filter(_IS_ONE_SIDED)
    some, leaves = some.with_columns(in_outer_part=pl.lit(None, pl.UInt32)), None
    for depth in count(1):
        part = _PATH.str.extract(f"^((?:/[^/]*){{{depth}}})/")
        some = some.with_columns(part=part).drop_nulls("part")
        some = some.with_columns(pl.len().over("doc_id", "part", "status").alias("len"))
        # A part of a part is wanted only if it has all the same leaves, as it then says more.
        some = some.filter(
            pl.col("len") > 1, (pl.col("len") == pl.col("in_outer_part")).fill_null(True)
        )
        if some.is_empty():
            break
        leaves = leaves_of(some["doc_id"].unique()) if leaves is None else leaves
        key = ["doc_id", "part"] if "doc_id" in leaves else ["part"]
        leaves = leaves.with_columns(part=part).join(some, key, "semi")
        sizes = leaves.group_by(key).len().with_columns(in_outer_part="len")
        some = some.drop("in_outer_part").join(sizes, [*key, "len"], "left", maintain_order="left")
        depths.scatter(some.drop_nulls("in_outer_part")["row"], depth)
    return depths


IS_OPEN_OR_WAIVED = pl.col("deviates") | pl.col("waiver").is_not_null()
IS_NUMBERED = pl.col("path").cast(pl.String).str.contains("/~#", literal=True)
UNNUMBERED_PATH = pl.col("path").cast(pl.String).str.replace_all("/~#[0-9]+", "/~#")
"""An element whose name is secret has a number instead, and each run gives out its own."""
FIRST_KEY = pl.col("path").cast(pl.String).str.extract("^/([^/]*)").fill_null("")
"""A later key may be named after a secret, and then changes when it is masked."""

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


KEY = ["device", "path"]

_REMEMBERED = (
    *("status", "deviates", "target_type", "target_value", "observed_type", "observed_value"),
    *("delta", "allowed", "rule", "expected", "severity", "waiver", "size", "last_deviated"),
    *("since", "runs", "may_be_older", "problem_id", "opened_by", "label_names", "elements"),
    "part_depth",
)
_OF_PEERS = {
    **dict.fromkeys(("asks_nothing", "asks_presence", "held_nothing"), pl.Boolean()),
    **dict.fromkeys(("peers", "agreeing"), pl.Int64()),
    "last_agreed": pl.Date(),
    **dict.fromkeys(("target_change", "accepted"), pl.Categorical()),
}


def join_with_earlier(
    leaves: pl.DataFrame, carried: pl.DataFrame, looked_back: pl.DataFrame, devices: pl.DataFrame
) -> pl.DataFrame:
    earlier = carried.select(*KEY, *_REMEMBERED)
    if len(looked_back):
        is_of_its_date = devices["seen_before"][looked_back["device"]] == looked_back["seen_before"]
        found = looked_back.filter(is_of_its_date).drop("seen_before").join(earlier, KEY, "anti")
        earlier = pl.concat([earlier, found], how="diagonal")
    earlier = earlier.rename({name: f"previous_{name}" for name in _REMEMBERED})
    paired = (
        _full_join(leaves, earlier)
        if len(earlier)
        else left_join(leaves, earlier).filter(IS_OPEN_OR_WAIVED)
    )
    return paired.with_columns(
        *devices["seen_before", "was_gone", "has_same_rules"][paired["device"]],
        has_same_target=_are_same(paired, "target", "previous_target"),
        has_same_observed=_are_same(paired, "observed", "previous_observed"),
        has_same_sides=_are_same(paired, "target", "observed"),
    )


def with_peer_targets(paired: pl.DataFrame, devices: pl.DataFrame, run: Run) -> pl.DataFrame:
    if not (run.manifest and run.manifest.peers):
        return paired.with_columns(
            pl.lit(None, type_).alias(name) for name, type_ in _OF_PEERS.items()
        )
    rows = paired[KEY].with_columns(devices["labels"][paired["device"]])
    return left_join(paired, peer_targets(run, run.manifest.peers.by, rows))


def renumber_secret_elements(carried: pl.DataFrame, leaves: pl.DataFrame) -> pl.DataFrame:
    """Gives a deviation in a secret array the number that its element has tonight.

    If as many deviate as before, they are paired in order: `~#2` and `~#3` may now be `~#3` and
    `~#4`. Else those whose number still deviates stay, and the rest pair up by their status.
    """
    if not carried["path"].unique().to_frame().select(IS_NUMBERED.any()).item():
        return carried
    path = pl.col("path").cast(pl.String)
    both = pl.concat(
        rows.filter("deviates", IS_NUMBERED).select(
            *KEY, "status", array=UNNUMBERED_PATH, side=pl.lit(side)
        )
        for side, rows in ((-1, carried), (1, leaves))
    )
    are_as_many = pl.col("side").sum().over("device", "array") == 0
    numbers = path.str.extract_all("/~#[0-9]+").list.eval(pl.element().str.slice(3).str.zfill(20))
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


def with_elements(paired: pl.DataFrame, leaves: pl.DataFrame, met: pl.DataFrame) -> pl.DataFrame:
    """Adds how many `elements` of a secret array report the value that an expectation is about.

    If one goes, the next takes its number. So a row that passes is then no proof.
    """
    if not (paired["expected"].count() or paired["previous_expected"].count()):
        return paired.with_columns(elements=pl.lit(None, pl.Int64))
    reported = leaves.drop_nulls(["expected", "observed_type"])[KEY]
    numbered = pl.concat([reported, met[KEY]]).filter(IS_NUMBERED)
    counts = numbered.group_by("device", array=UNNUMBERED_PATH).agg(
        elements=pl.len().cast(pl.Int64)
    )
    rows = paired.with_columns(array=pl.when(IS_NUMBERED).then(UNNUMBERED_PATH))
    return left_join(rows, counts, ["device", "array"]).drop("array")


def left_join(rows: pl.DataFrame, more: pl.DataFrame, key: Sequence[str] = KEY) -> pl.DataFrame:
    """A left join, which is spared where there is nothing to join."""
    if len(more):
        return rows.join(more, key, "left", nulls_equal=True, maintain_order="left")
    types = {name: type_ for name, type_ in more.schema.items() if name not in key}
    return rows.with_columns(pl.lit(None, type_).alias(name) for name, type_ in types.items())


def _full_join(leaves: pl.DataFrame, earlier: pl.DataFrame) -> pl.DataFrame:
    """Keeps the rows that deviate, are waived or deviated. Only those have their columns copied."""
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
    """Takes two sides, as `target`. 4.0 is 4, and "4" is not. Two absent values are the same."""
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
