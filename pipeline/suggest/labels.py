"""Tells what a whole fleet does from what one site or model does."""

from collections.abc import Collection

import polars as pl

from pipeline.report.figures import spelled

_EXPECTED_TO_TELL = 5
"""A label's value tells nothing unless this many of its devices would be affected by chance."""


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
        used = pl.col("used")
        by_value = rows.join(self._labels, "doc").group_by("name", "value")
        values = by_value.agg(pl.len(), off=used.median().abs(), passing=(used.abs() <= 1).mean())
        # The median of a few rows wanders, and there may be many values to try.
        is_off = pl.col("off") > 0.25 + 1.5 / pl.col("len").sqrt()
        found = values.filter(is_off, pl.col("passing") > 0.1, pl.col("len") >= 20)
        return _said(found.sort("name", "value"))


def _said(values: pl.DataFrame) -> str | None:
    return spelled(f"{values['name'][0]} {values['value'][0]}") if len(values) else None
