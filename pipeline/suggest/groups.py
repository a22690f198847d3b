"""The sample's rows as NumPy records, cut into the groups that get an entry each.

Polars describes all rows at once, and a group is a slice of them. On 3,000 noisy paths that takes
under 2 CPU seconds, where Polars queries for each path take 25.
"""

from dataclasses import dataclass

import numpy as np
import polars as pl
import polars.selectors as cs
from numpy.typing import NDArray

Records = NDArray[np.void]
Flags = NDArray[np.bool_]
Floats = NDArray[np.float64]
Devices = NDArray[np.integer]
"""Each is the number of a device in the sample."""

FEWEST_DEVICES = 10
"""Fewer are no evidence of how a fleet behaves."""
A_FEW, A_THIRD, MOST, NEARLY_ALL = 0.1, 1 / 3, 0.5, 0.8
"""Shares of the devices. What only a few have is taken for a fault, however harmless it looks."""
ARE_NUMERALS = pl.all_horizontal(
    pl.col("^.*_kind$").eq_missing("number"), pl.col("status") == "out_of_tolerance"
)
"""The version "2.1" is not "2.10". Only a real number on the other side shows that it is none."""


@dataclass(frozen=True)
class Group:
    """A family of paths, or one of them. Its counts are of all the devices that were compared."""

    pattern: str
    family: str
    rows: Records
    """Those in the sample that are not waived."""
    scale: float
    total: int
    passing: int
    deviations: int

    def share(self, rows: Records) -> float:
        """It goes by the counts, as a report need not hold the rows that are in tolerance."""
        return min(len(rows) * self.scale / self.total, 1)


def as_records(rows: pl.DataFrame) -> Records:
    """Keeps the numbers and flags, and adds what tells an odd value from the usual ones.

    A null becomes NaN, false or "". `form` is a hash of how a value is written: `ERROR: no session`
    is not written like `4f9a`, nor a time of 1970 like one of today.
    """
    text = pl.when(pl.col("observed_type") != "number").then("observed_value")
    year = text.str.extract("^([0-9]{4}-)[0-9]{2}-").fill_null("")
    return rows.select(
        cs.numeric(),
        cs.boolean().fill_null(False),
        pl.col("observed_type", "observed_kind").fill_null(""),
        is_extra=pl.col("target_type").is_null(),
        form=(year + text.str.replace_all(r"[\w+/=.-]+", "x")).hash(),
        are_numerals=ARE_NUMERALS.fill_null(False),
    ).to_numpy(structured=True)


def count_distinct(values: NDArray[np.generic]) -> int:
    return len(set(values.tolist()))


def are_too_few(rows: Records) -> bool:
    return count_distinct(rows["device"]) < FEWEST_DEVICES


class Labels:
    """The labels of the sampled devices, each with a name such as `site Oslo`."""

    def __init__(self, labels: pl.DataFrame, devices: int) -> None:
        """One row of `labels` is a `device`, with a `key` and its `value`."""
        labels = labels.drop_nulls().sort("key", "value")
        distinct = labels.select("key", "value").unique(maintain_order=True)
        self.names = [f"{key} {value}" for key, value in distinct.iter_rows()]
        self._keys = distinct["key"].rle_id().to_numpy()
        # A row for each device and a column for each key. A missing label is one past the last.
        self.of_devices = np.full((devices, labels["key"].n_unique()), len(self.names))
        numbers = labels.select("key", "value").to_struct().rle_id()
        self.of_devices[labels["device"], labels["key"].rle_id()] = numbers

    def sums(self, devices: Devices, amounts: Floats | None = None) -> Floats:
        """Adds up, for each label, the amounts of its devices. With none, it counts them."""
        labels = self.of_devices[devices]
        weights = None if amounts is None else amounts.repeat(labels.shape[1])
        return np.bincount(labels.ravel(), weights, len(self.names) + 1)[:-1].astype(np.float64)

    def confining(self, some: Devices, among: Devices) -> str | None:
        """If a label spares a quarter of the devices, names its value that spares the fewest."""

        def of_its_key(amounts: Floats) -> Floats:
            return np.bincount(self._keys, amounts).astype(np.float64).take(self._keys)

        devices, hit = self.sums(np.unique(among)), self.sums(np.unique(some))
        by_chance = devices * of_its_key(hit) / of_its_key(devices).clip(1)
        # Where chance would hit only a handful, it may as well hit none.
        is_spared = (by_chance >= 5) & (hit <= A_FEW * by_chance)
        is_found = (4 * of_its_key(devices * is_spared) >= of_its_key(devices)) & (devices > 0)
        found = [(hit[label], self.names[label]) for label in np.flatnonzero(is_found)]
        return max(found)[1] if found else None
