"""Lays labels over others: a device's over its target's, and an inventory's over a device's."""

from collections.abc import Collection

import numpy as np
import polars as pl
import pyarrow as pa

from pipeline.base.arrays.codes import starts_of
from pipeline.base.arrays.columns import children
from pipeline.read.pairing.batch import LABELS


def laid_over(below: pa.Array, above: pa.Array, owned: Collection[str] = ()) -> pa.Array:
    """Takes two columns of labels. Where `above` is not null, it alone gives the `owned` names.

    >>> below = pa.array([{"site": "lab", "model": "a"}] * 2, LABELS)
    >>> laid_over(below, pa.array([{"hall": "2"}, None], LABELS), owned=["site"]).to_pylist()
    [[('hall', '2'), ('model', 'a')], [('model', 'a'), ('site', 'lab')]]
    """
    if not (len(below.values) or owned or above.null_count):
        return above
    lower = _long(below)
    is_covered = pl.Series(above.is_valid())[lower["row"]]
    lower = lower.filter(~(pl.col("name").is_in(list(owned)) & is_covered))
    labels = pl.concat([lower, _long(above)]).unique(["row", "name"], keep="last")
    labels = labels.sort("row", "name")
    starts = starts_of(np.bincount(labels["row"], minlength=len(below)))
    names, values = (labels[one].to_arrow().cast(pa.string()) for one in ("name", "value"))
    return pa.MapArray.from_arrays(starts.astype(np.int32), names, values, LABELS)


def _long(labels: pa.Array) -> pl.DataFrame:
    entries, lengths = children(labels)
    name, value = entries.flatten()
    row = np.repeat(np.arange(len(labels)), lengths)
    return pl.DataFrame({"row": row, "name": name, "value": value})
