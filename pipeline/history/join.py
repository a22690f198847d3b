"""Joins tonight's leaves with the drift so far.

In a joined row, the columns of the device's last sighting start with `previous_`.
"""

from collections.abc import Sequence

import polars as pl

from pipeline.history.leaves import IS_NUMBERED, IS_OPEN_OR_WAIVED, UNNUMBERED_PATH, peer_targets
from pipeline.history.snapshot import Run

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
