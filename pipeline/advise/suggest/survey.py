"""The sample's rows as NumPy records, cut into the groups that get an entry each.

Polars describes all rows at once, and a group is a slice of them. On 3,000 noisy paths that takes
under 2 CPU seconds, where Polars queries for each path take 25.

What a draft rests on: counts for every path, and all the rows of a sample of devices.

Array positions and generated keys fold into `*`. The paths that fold alike are a family, so that
`/sensors/0/c` and `/sensors/1/c` are both `/sensors/*/c`.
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
from pipeline.rules.book import load_rules
from pipeline.rules.checks.numbers import is_numeric
from pipeline.rules.checks.timestamps import nanoseconds_of
from pipeline.rules.validation import parse_json
from pipeline.support.sql import sql_file
from pipeline.syntax.patterns import PatternSet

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


_SAMPLED_ROWS, _MOST_ROWS, _SAMPLED_DEVICES = 120_000, 1_000_000, 1000
"""So many devices are sampled even if their rows are more than usual, unless far too many."""
_MANY_KEYS = 20
"""With so many rare keys that look made up, a container has generated keys."""
_MADE_UP = "[0-9]|^[a-fA-F:-]{6,}$"
_TABLES = """
CREATE VIEW earlier AS {earlier};
CREATE VIEW compared AS FROM documents WHERE presence = 'compared';
CREATE TABLE sampled AS SELECT *, row_number() OVER (ORDER BY doc_id) - 1 AS device
FROM (SELECT doc_id, labels FROM compared ORDER BY hash(doc_id), 1 LIMIT {count})
"""


class Survey:
    def __init__(self, db: Database, manifest: Manifest, day: date, earlier: str | None) -> None:
        """`earlier` is a query for the leaves of the date before, if there is one."""
        self.db, self.manifest, self.run_date = db, manifest, day
        self.has_two_dates, self.only_deviations = earlier is not None, manifest.only_deviations
        self.options = _rules_in_force(manifest)
        self.policies = [policy for _, policy in load_rules(self.options, None).policies()]
        expected = (entry.field for rules in manifest.rule_layers() for entry in rules.expect)
        self._critical = PatternSet(self.listed("critical_fields"))
        self.guards = PatternSet([*self._critical.patterns, *expected])
        self.closed = PatternSet(self.listed("forbid_unexpected"))
        self.tolerated = PatternSet(entry.field for entry in self.listed("tolerances"))
        self.named = PatternSet((array.field for array in manifest.named_arrays()), subtrees=False)

        earlier = earlier or "FROM leaves LIMIT 0"
        db.execute(_TABLES.format(earlier=earlier, count=_sample_size(manifest)))
        self.fleet, self.sampled = len(db.table("compared")), len(db.table("sampled"))
        self.has_own_rules = bool(len(db.sql("FROM compared WHERE own_rules LIMIT 1")))
        self.arrays: set[str] = set()
        self.paths = self._folded(self.frame(sql_file("suggest/counts")).fill_null(0))
        db.register("folded", self.paths["path", "pattern", "family", "is_element"].to_arrow())
        self.families = self.paths.filter(pl.col("rows") > 0)["family"].unique().sort().to_list()

        in_sample = "doc_id IN (SELECT doc_id FROM sampled)"
        rows = self.frame(self.rows_query(in_sample, in_sample))
        rows = rows.join(self.frame("SELECT doc_id, device FROM sampled"), "doc_id")
        self.rows = self.described(rows).sort("device", "path").with_row_index("row")
        self.most_rows: int = self.rows.select(pl.len().over("device").max()).item() or 0
        labels = self.frame("SELECT device, unnest(map_entries(labels)) AS entry FROM sampled")
        self.labels = Labels(labels.unnest("entry"), self.sampled)

    def listed(self, option: str) -> list[Any]:
        """Returns the items of one of the lists in force, those of the overrides too."""
        return [item for policy in self.policies for item in getattr(policy, option)]

    def is_guarded(self, path: str) -> bool:
        """Whether a path is critical or has an expectation."""
        return bool(self.guards.matching(path) or self._critical.matching_above(path))

    def frame(self, query: str, **parameters: object) -> pl.DataFrame:
        return pl.DataFrame(self.db.sql(query, params=parameters or None).to_arrow_table())

    def rows_query(self, wanted: str, wanted_before: str) -> str:
        query = Template(sql_file("suggest/rows"))
        return query.substitute(wanted=wanted, wanted_before=wanted_before)

    def described(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Adds each side's `kind` and `number`, for a time in seconds, and their `distance`."""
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

    def groups(self, rows: pl.DataFrame, by: str) -> Iterator[Group]:
        """`by` is `family` or `pattern`."""
        rows = rows.sort(by, "row")
        records = as_records(rows)
        sizes = rows.group_by(name=by).agg(pl.col("family").first(), pl.len())
        counts = self.paths.group_by(name=by).agg(pl.col("rows", "passing", "deviations").sum())
        scale, start = self.fleet / self.sampled, 0
        for name, family, size, *figures in sizes.join(counts, "name").sort("name").iter_rows():
            yield Group(name, family, records[start : start + size], scale, *figures)
            start += size

    def confining(self, some: Devices, among: Devices) -> str | None:
        """Names a label to which `some` of the devices that have a path are confined."""
        return self.labels.confining(
            some, np.arange(self.sampled) if self.only_deviations else among
        )

    def _folded(self, paths: pl.DataFrame) -> pl.DataFrame:
        """Gives each path its own `pattern` and its `family`, one level at a time."""
        key, family, depth, done = pl.col("key"), pl.col("family"), 0, list[pl.DataFrame]()
        is_rare = pl.col("rows").max().over("family", "key") <= max(A_FEW * self.fleet, 1)
        is_generated = pl.col("is_rare") & key.str.contains(_MADE_UP)
        has_many = key.filter(is_generated).n_unique().over("family") >= _MANY_KEYS
        is_index = key.str.contains("^[0-9]+$") | ((pl.col("rows") == 0) & ~pl.col("is_undecided"))
        paths = paths.with_columns(family=pl.lit(""), is_element=False)
        while len(paths) or not done:
            step = pl.col("path").str.extract(f"^(?:/[^/]*){{{depth}}}/([^/]*)").replace("*", "~2")
            paths, depth = paths.with_columns(key=step), depth + 1
            done.append(paths.filter(key.is_null()).drop("key"))
            paths = paths.drop_nulls("key").with_columns(is_rare=is_rare)
            containers = paths.group_by("family").agg(pl.col("path").first(), is_index.all())
            for name, path, by_index in containers.iter_rows():
                if name and (by_index or self.named.matching("/".join(path.split("/")[:depth]))):
                    self.arrays.add(name)
            in_array = family.is_in(self.arrays)
            folded = pl.when(in_array | (has_many & is_generated)).then(pl.lit("*")).otherwise(key)
            paths = paths.with_columns(
                family=family + "/" + folded,
                is_element=pl.col("is_element") | in_array,
            ).drop("is_rare")
        # Twice, as two stars in a row share a slash.
        star = r"/\*(/|$)", "/~2$1"
        own = pl.col("path").str.replace_all(*star).str.replace_all(*star)
        # The number in place of a secret name is in the report alone, so no pattern can match it.
        is_numbered = pl.col("path").str.contains("/~#", literal=True)
        return pl.concat(done).with_columns(
            pattern=pl.when(is_numbered).then(family).otherwise(own)
        )


def _rules_in_force(manifest: Manifest) -> dict[str, Any]:
    """Less what the manifest may have masked. No entry is drafted where that applies."""
    rules: Any = parse_json(bytes(manifest.rules).decode())
    for layer in (rules, *rules.get("overrides", ())):
        rewrites = [rewrite for rewrite in layer.get("rewrites", ()) if rewrite["match"] != MASK]
        layer.update(expect=[], waivers=[], rewrites=rewrites)
    return dict(rules)


def _sample_size(manifest: Manifest) -> int:
    counts = manifest.counts
    rows_a_device = sum(getattr(counts, name) for name in STATUS_NAMES) // counts.documents + 1
    affordable = min(_SAMPLED_DEVICES, _MOST_ROWS // rows_a_device)
    return max(_SAMPLED_ROWS // rows_a_device, affordable, 1)
