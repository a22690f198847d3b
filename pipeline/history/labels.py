"""Finds the label that best explains which devices have a problem."""

import math

import polars as pl

_NO_LABELS = pl.DataFrame(
    schema={
        **dict.fromkeys(("problem_id", "label"), pl.Categorical),
        "with_label": pl.Int32,
        "label_values": pl.List(pl.String),
    }
)


def labels_of(devices: pl.DataFrame) -> pl.DataFrame:
    entries = devices.with_columns(pl.col("labels").map.entries()).explode("labels")
    rows = entries.unnest("labels").rename({"key": "label"}).drop_nulls("label")
    return rows.cast(dict.fromkeys(("label", "value"), pl.Categorical)).with_columns(count=1)


def best_labels(
    counts: pl.DataFrame, told: pl.DataFrame, holders: pl.DataFrame, fleet: int
) -> pl.DataFrame:
    """Returns the `label`, with its `label_values`, that best explains each problem that has one.

    With the values that are hit hardest first, each row stands for its value and those before it.
    Chance would give the first one's evidence in under 1 of 1,000 problems, and each further one's
    in under 1 of 20, however many there are to guess.
    """
    if counts.is_empty():
        return _NO_LABELS
    labels_to_guess = max(holders["label"].n_unique(), 1)
    holders = holders.select("label", "value", holders="count", values=pl.len().over("label"))
    of_a_label = ["problem_id", "label"]
    inside, members, holding = (
        pl.col(name).cast(pl.Float64) for name in ("with_label", "members", "holders")
    )
    stands_out = (2 * inside >= members) & (
        inside * (fleet - holding) >= 3 * (members - inside) * holding
    )
    guesses = pl.col("taken") * (20 * pl.col("values")).log() + math.log(50 * labels_to_guess)
    rows = (
        counts.join(told, "problem_id")
        .join(holders, ["label", "value"])
        .sort(-pl.col("count") / pl.col("holders"), -pl.col("holders"), "value")
        .with_columns(
            taken=pl.col("count").cum_count().over(of_a_label),
            with_label=pl.col("count").cum_sum().over(of_a_label),
            holders=pl.col("holders").cum_sum().over(of_a_label),
        )
    )
    best = (
        rows.filter(stands_out)
        .with_columns(score=(_evidence(inside, holding, members, fleet) - guesses).round(6))
        .filter(pl.col("score") > 0)
        .sort(-pl.col("score"), "label", "taken")
        .unique("problem_id", keep="first")
    )
    return (
        rows.join(best.select(*of_a_label, enough="taken"), of_a_label)
        .filter(pl.col("taken") <= pl.col("enough"))
        .group_by(of_a_label)
        .agg(pl.col("with_label").max(), label_values=pl.col("value").cast(pl.String).sort())
    )


def _evidence(inside: pl.Expr, holders: pl.Expr, members: pl.Expr, fleet: int) -> pl.Expr:
    """How well a label picks out a group: the log-likelihood ratio of their two-by-two table."""
    cells_with_row_and_column = [
        (inside, holders, members),
        (holders - inside, holders, fleet - members),
        (members - inside, fleet - holders, members),
        (fleet - holders - members + inside, fleet - holders, fleet - members),
    ]
    return pl.sum_horizontal(
        cell * (cell.clip(1) * fleet / (row * column).clip(1)).log()
        for cell, row, column in cells_with_row_and_column
    )
