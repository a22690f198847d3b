"""Loads the evidence for a draft: counts for every path, and all the rows of a sample of devices.

Array positions and generated keys fold into `*`. The paths that fold alike are a family, so
`/sensors/0/c` and `/sensors/1/c` are both `/sensors/*/c`.

Polars prepares all rows at once, and each group of paths gets a slice of them as NumPy records. On
3,000 noisy paths that takes under 2 CPU seconds, where Polars queries for each path take 25.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from string import Template
from typing import Any

import numpy as np
import polars as pl
import polars.selectors as cs
from numpy.typing import NDArray

from pipeline.query.database import Database
from pipeline.report.format import Manifest
from pipeline.report.tables import MASK, SIDES, STATUS_NAMES
from pipeline.rules.checks.numbers import is_numeric
from pipeline.rules.checks.timestamps import nanoseconds_of
from pipeline.rules.files import load_rules
from pipeline.rules.validation import parse_json
from pipeline.support.sql import sql_file
from pipeline.syntax.patterns import PatternSet

Records = NDArray[np.void]
Flags = NDArray[np.bool_]
Floats = NDArray[np.float64]
_DeviceIndexes = NDArray[np.integer]

MIN_DEVICES = 10
"""Fewer devices are no evidence of how a fleet behaves."""
MAX_SAMPLE_ROWS = 1_000_000
"""The sample has no more devices than fit in about this many rows."""
_USUAL_SAMPLE_ROWS, _MIN_SAMPLE_DEVICES = 120_000, 1000  # The larger sample is taken.
A_FEW, A_THIRD, MOST, NEARLY_ALL = 0.1, 1 / 3, 0.5, 0.8
"""Shares of the devices. What only a few have is taken for a fault, however harmless it looks."""
BOTH_QUOTED = pl.all_horizontal(
    pl.col("^.*_kind$").eq_missing("number"), pl.col("status") == "out_of_tolerance"
)
"""Whether both sides are numbers in quotes. These may be versions, where "2.1" is not "2.10"."""
_MIN_EXPECTED_HITS = 5  # Where chance would hit fewer of a label's devices, it may well hit none.
_MIN_GENERATED_KEYS = 20  # A container with this many rare keys that look generated is folded.
_GENERATED_KEY = "[0-9]|^[a-fA-F:-]{6,}$"
_CREATE_TABLES = """
CREATE VIEW earlier AS {earlier};
CREATE VIEW compared AS FROM documents WHERE presence = 'compared';
CREATE TABLE sampled AS SELECT *, row_number() OVER (ORDER BY doc_id) - 1 AS device
FROM (SELECT doc_id, labels FROM compared ORDER BY hash(doc_id), 1 LIMIT {count})
"""


@dataclass(frozen=True)
class PathGroup:
    """A family of paths, or one path of a family. The counts are of all compared devices."""

    pattern: str
    family: str
    rows: Records  # The group's rows in the sample, less the waived ones.
    scale: float  # The size of the fleet over the size of the sample.
    total: int
    passing: int
    deviations: int

    def share(self, rows: Records) -> float:
        """Estimates the share of all the group's rows, even those that the report leaves out."""
        return min(len(rows) * self.scale / self.total, 1)


def as_records(rows: pl.DataFrame) -> Records:
    """Keeps the numeric and boolean columns, and adds those that tell an odd value from the usual.

    A null becomes NaN, false or "". `format` is a hash of how a value is written:
    `ERROR: no session` is not written like `4f9a`, nor a time of 1970 like a time of today.
    """
    text = pl.when(pl.col("observed_type") != "number").then("observed_value")
    year = text.str.extract("^([0-9]{4}-)[0-9]{2}-").fill_null("")
    return rows.select(
        cs.numeric(),
        cs.boolean().fill_null(False),
        pl.col("observed_type", "observed_kind").fill_null(""),
        is_extra=pl.col("target_type").is_null(),
        format=(year + text.str.replace_all(r"[\w+/=.-]+", "x")).hash(),
        both_quoted=BOTH_QUOTED.fill_null(False),
    ).to_numpy(structured=True)


def count_distinct(values: NDArray[np.generic]) -> int:
    return len(set(values.tolist()))


def has_few_devices(rows: Records) -> bool:
    return count_distinct(rows["device"]) < MIN_DEVICES


class _SampleLabels:
    """The labels of the sampled devices, each with a name such as `site Oslo`."""

    def __init__(self, labels: pl.DataFrame, devices: int) -> None:
        """`labels` has a row for each label of each device: `device`, `key` and `value`."""
        labels = labels.drop_nulls().sort("key", "value")
        distinct = labels.select("key", "value").unique(maintain_order=True)
        self.names = [f"{key} {value}" for key, value in distinct.iter_rows()]
        self._keys = distinct["key"].rle_id().to_numpy()
        # A row for each device and a column for each key. A missing label is `len(names)`.
        self.by_device = np.full((devices, labels["key"].n_unique()), len(self.names))
        numbers = labels.select("key", "value").to_struct().rle_id()
        self.by_device[labels["device"], labels["key"].rle_id()] = numbers

    def sums(self, devices: _DeviceIndexes, amounts: Floats | None = None) -> Floats:
        """Sums `amounts` by the labels of their devices. Without amounts, counts the devices."""
        labels = self.by_device[devices]
        weights = None if amounts is None else amounts.repeat(labels.shape[1])
        return np.bincount(labels.ravel(), weights, len(self.names) + 1)[:-1].astype(np.float64)

    def confining_label(self, affected: _DeviceIndexes, among: _DeviceIndexes) -> str | None:
        """Names a label to which the `affected` devices are confined, such as `site Oslo`.

        Some values of its key must spare a quarter of the devices. The worst hit value is named.
        """

        def sum_by_key(amounts: Floats) -> Floats:
            return np.bincount(self._keys, amounts).astype(np.float64).take(self._keys)

        devices, hit = self.sums(np.unique(among)), self.sums(np.unique(affected))
        by_chance = devices * sum_by_key(hit) / sum_by_key(devices).clip(1)
        is_spared = (by_chance >= _MIN_EXPECTED_HITS) & (hit <= A_FEW * by_chance)
        is_found = (4 * sum_by_key(devices * is_spared) >= sum_by_key(devices)) & (devices > 0)
        found = [(hit[label], self.names[label]) for label in np.flatnonzero(is_found)]
        return max(found)[1] if found else None


class Survey:
    """One date of a report: the rules in force, counts by path, and the sampled rows."""

    def __init__(self, db: Database, manifest: Manifest, day: date, earlier: str | None) -> None:
        """`earlier` is a query for the leaves of the date before, if there is one."""
        self.db, self.manifest, self.run_date = db, manifest, day
        self.has_two_dates, self.only_deviations = earlier is not None, manifest.only_deviations
        self.options = _rules_in_force(manifest)
        self.policies = [policy for _, policy in load_rules(self.options, None).policies()]
        expected = (
            entry.field for rules in manifest.rules_and_overrides() for entry in rules.expect
        )
        self._critical = PatternSet(self._option_items("critical_fields"))
        self.guards = PatternSet([*self._critical.patterns, *expected])
        self.forbidden = PatternSet(self._option_items("forbid_unexpected"))
        self.with_tolerance = PatternSet(entry.field for entry in self._option_items("tolerances"))
        array_fields = (array.field for array in manifest.named_arrays())
        self.named_arrays = PatternSet(array_fields, subtrees=False)

        earlier = earlier or "FROM leaves LIMIT 0"
        db.execute(_CREATE_TABLES.format(earlier=earlier, count=_sample_size(manifest)))
        self.fleet_size, self.sample_size = len(db.table("compared")), len(db.table("sampled"))
        self.has_own_rules = bool(len(db.sql("FROM compared WHERE own_rules LIMIT 1")))
        self.arrays: set[str] = set()
        self.paths = self._fold_paths(self.query(sql_file("suggest/counts")).fill_null(0))
        db.register("folded", self.paths["path", "pattern", "family", "is_element"].to_arrow())
        self.families = self.paths.filter(pl.col("rows") > 0)["family"].unique().sort().to_list()

        in_sample = "doc_id IN (SELECT doc_id FROM sampled)"
        rows = self.query(self.rows_query(in_sample, in_sample))
        rows = rows.join(self.query("SELECT doc_id, device FROM sampled"), "doc_id")
        self.rows = self.add_distances(rows).sort("device", "path").with_row_index("row")
        self.max_device_rows: int = self.rows.select(pl.len().over("device").max()).item() or 0
        labels = self.query("SELECT device, unnest(map_entries(labels)) AS entry FROM sampled")
        self.labels = _SampleLabels(labels.unnest("entry"), self.sample_size)

    def _option_items(self, option: str) -> list[Any]:
        """Returns the items of a list option in the rules in force, overrides included."""
        return [item for policy in self.policies for item in getattr(policy, option)]

    def is_guarded(self, path: str) -> bool:
        """Whether a path is critical or has an expectation."""
        return bool(self.guards.matching(path) or self._critical.matching_above(path))

    def query(self, query: str, **parameters: object) -> pl.DataFrame:
        return pl.DataFrame(self.db.sql(query, params=parameters or None).to_arrow_table())

    def rows_query(self, wanted: str, wanted_before: str) -> str:
        query = Template(sql_file("suggest/rows"))
        return query.substitute(wanted=wanted, wanted_before=wanted_before)

    def add_distances(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Adds each side's `kind` and `number` (seconds for a time), their `distance` and flags."""
        for side in SIDES:
            text = pl.col(f"{side}_value")
            dated = rows.filter(text.str.contains("^[0-9]{4}-")).select(text.unique())
            seconds = dated.select(nanoseconds_of(text).cast(pl.Float64) / 1e9).to_series()
            time = text.replace_strict(dated.to_series(), seconds, default=None).cast(pl.Float64)
            number = pl.when(is_numeric(side)).then(text.cast(pl.Float64, strict=False))
            as_time = pl.when(time.is_not_null()).then(pl.lit("time")).otherwise(f"{side}_type")
            kind = pl.when(number.is_not_null()).then(pl.lit("number")).otherwise(as_time)
            columns = {f"{side}_number": pl.coalesce(number, time), f"{side}_kind": kind}
            rows = rows.with_columns(**columns)
        are_alike = pl.col("target_kind") == pl.col("observed_kind")
        difference = pl.when(are_alike).then(pl.col("observed_number") - pl.col("target_number"))
        guarded = filter(self.is_guarded, rows["path"].unique())
        return rows.with_columns(
            distance=pl.coalesce("delta", difference),
            is_guarded=pl.col("path").is_in(list(guarded) if self.guards.patterns else []),
            is_masked=pl.any_horizontal(pl.col("^.*_value$").eq_missing(MASK)),
        )

    def groups(self, rows: pl.DataFrame, by: str) -> Iterator[PathGroup]:
        """Splits rows into groups `by` their `family` or their `pattern`."""
        rows = rows.sort(by, "row")
        records = as_records(rows)
        sizes = rows.group_by(name=by).agg(pl.col("family").first(), pl.len())
        counts = self.paths.group_by(name=by).agg(pl.col("rows", "passing", "deviations").sum())
        scale, start = self.fleet_size / self.sample_size, 0
        for name, family, size, *totals in sizes.join(counts, "name").sort("name").iter_rows():
            yield PathGroup(name, family, records[start : start + size], scale, *totals)
            start += size

    def confining_label(self, affected: _DeviceIndexes, among: _DeviceIndexes) -> str | None:
        """Names a label to which the `affected` devices are confined, `among` those with a path."""
        among = np.arange(self.sample_size) if self.only_deviations else among
        return self.labels.confining_label(affected, among)

    def _fold_paths(self, paths: pl.DataFrame) -> pl.DataFrame:
        """Adds each path's own `pattern` and its `family`, folding one level at a time."""
        key, family, depth, done = pl.col("key"), pl.col("family"), 0, list[pl.DataFrame]()
        is_rare = pl.col("rows").max().over("family", "key") <= max(A_FEW * self.fleet_size, 1)
        is_generated = pl.col("is_rare") & key.str.contains(_GENERATED_KEY)
        has_many = key.filter(is_generated).n_unique().over("family") >= _MIN_GENERATED_KEYS
        is_index = key.str.contains("^[0-9]+$") | ((pl.col("rows") == 0) & ~pl.col("is_undecided"))
        paths = paths.with_columns(family=pl.lit(""), is_element=False)
        while len(paths) or not done:
            segment = pl.col("path").str.extract(f"^(?:/[^/]*){{{depth}}}/([^/]*)")
            paths, depth = paths.with_columns(key=segment.replace("*", "~2")), depth + 1
            done.append(paths.filter(key.is_null()).drop("key"))
            paths = paths.drop_nulls("key").with_columns(is_rare=is_rare)
            containers = paths.group_by("family").agg(pl.col("path").first(), is_index.all())
            for name, path, by_index in containers.iter_rows():
                container = "/".join(path.split("/")[:depth])
                if name and (by_index or self.named_arrays.matching(container)):
                    self.arrays.add(name)
            in_array = family.is_in(self.arrays)
            folded = pl.when(in_array | (has_many & is_generated)).then(pl.lit("*")).otherwise(key)
            paths = paths.with_columns(
                family=family + "/" + folded, is_element=pl.col("is_element") | in_array
            ).drop("is_rare")
        # Twice, as two stars in a row share a slash.
        star = r"/\*(/|$)", "/~2$1"
        own = pl.col("path").str.replace_all(*star).str.replace_all(*star)
        # `~#N`, the mask for a secret name, exists only in the report, so no pattern can match it.
        is_numbered = pl.col("path").str.contains("/~#", literal=True)
        pattern = pl.when(is_numbered).then(family).otherwise(own)
        return pl.concat(done).with_columns(pattern=pattern)


def _rules_in_force(manifest: Manifest) -> dict[str, Any]:
    """Returns the date's rules, less any that may be masked. Their paths get no entry."""
    rules: Any = parse_json(bytes(manifest.rules).decode())
    for layer in (rules, *rules.get("overrides", ())):
        rewrites = [rewrite for rewrite in layer.get("rewrites", ()) if rewrite["match"] != MASK]
        layer.update(expect=[], waivers=[], rewrites=rewrites)
    return dict(rules)


def _sample_size(manifest: Manifest) -> int:
    counts = manifest.counts
    rows_per_device = sum(getattr(counts, name) for name in STATUS_NAMES) // counts.documents + 1
    wanted = max(_USUAL_SAMPLE_ROWS // rows_per_device, _MIN_SAMPLE_DEVICES)
    return max(min(wanted, MAX_SAMPLE_ROWS // rows_per_device), 1)
