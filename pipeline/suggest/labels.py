"""Tells what a whole fleet does from what one site or model does."""

from collections.abc import Collection
from typing import NamedTuple

import polars as pl

from pipeline.base.figures import spelled
from pipeline.suggest.proposals import A_FEW, FEWEST_DEVICES, MOST

_EXPECTED_TO_TELL = 5
"""A label's value tells nothing unless this many of its devices would be affected by chance."""
_USED = pl.col("used")


class Holders(NamedTuple):
    label: str
    devices: list[int]


class Labels:
    def __init__(self, labels: pl.DataFrame) -> None:
        """Takes the `doc`, `name` and `value` of the labels in a sample."""
        self._labels = labels

    def confining(self, some: Collection[int], among: Collection[int]) -> str | None:
        """If the values of a label spare a quarter of the devices, names the one that spares least.

        >>> sites = {"doc": range(40), "name": "site", "value": ["Oslo", "Lyon"] * 20}
        >>> labels = Labels(pl.DataFrame(sites))
        >>> labels.confining(range(0, 40, 2), range(40)), labels.confining(range(20), range(40))
        ('site Oslo', None)
        """
        affected, expected = pl.col("affected"), pl.len() * len(some) / max(len(among), 1)
        values = (
            self._labels.filter(pl.col("doc").is_in(list(among)))
            .group_by("name", "value")
            .agg(pl.len(), affected=pl.col("doc").is_in(list(some)).sum(), expected=expected)
        )
        is_spared = (pl.col("expected") >= _EXPECTED_TO_TELL) & (
            10 * affected <= pl.col("expected")
        )
        spared = pl.when(is_spared).then("len").sum().over("name")
        found = values.filter(4 * spared >= len(among)).sort(-affected.cast(int), "name", "value")
        return _said(found)

    def shifted(self, rows: pl.DataFrame) -> str | None:
        """Takes `doc` and `used`, the signed share of a tolerance that a row uses.

        Names a value whose devices are off to one side, and yet would often pass.
        """
        passing = _USED.filter(_USED.abs() <= 1)
        by_value = rows.join(self._labels, "doc").group_by("name", "value")
        # The mean of a few rows wanders, and there may be many values to try.
        least = 0.2 + 3.5 * passing.std() / passing.len().sqrt()
        values = by_value.agg(
            is_off=(passing.mean().abs() > least) & (passing.len() >= FEWEST_DEVICES),
            passes_often=passing.len() > A_FEW * pl.len(),
        )
        return _said(values.filter("is_off", "passes_often").sort("name", "value"))

    def noisier(self, rows: pl.DataFrame) -> Holders | None:
        """Takes the same. Finds a value whose minority of the devices is twice as far off."""
        sizes = rows.select("doc", size=_USED.abs().clip(upper_bound=1))
        total, others = pl.lit(sizes["size"].sum()), len(rows) - pl.len()
        by_value = sizes.join(self._labels, "doc").group_by("name", "value")
        times = pl.col("size").mean() / ((total - pl.col("size").sum()) / others)
        values = by_value.agg(pl.len(), pl.col("doc").unique(), times=times).filter(
            pl.col("len").is_between(4 * FEWEST_DEVICES, MOST * len(rows)), pl.col("times") >= 2
        )
        found = values.sort("len", "name", "value", descending=True)
        return Holders(label, found["doc"][0].to_list()) if (label := _said(found)) else None


def _said(values: pl.DataFrame) -> str | None:
    return spelled(f"{values['name'][0]} {values['value'][0]}") if len(values) else None
