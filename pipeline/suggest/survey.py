"""What a draft rests on: exact counts for every path, and all the rows of a sample of devices."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import duckdb
import polars as pl

from pipeline.base.patterns import PatternSet
from pipeline.base.report_format import Manifest
from pipeline.base.vocabulary import STATUS_NAMES
from pipeline.suggest.describing import described
from pipeline.suggest.folding import Folds
from pipeline.suggest.labels import Labels
from pipeline.suggest.names import first_secret_name

_SAMPLED_ROWS, _MOST_ROWS = 120_000, 1_000_000
_SAMPLED_DEVICES = 1000
"""So many are sampled even if their rows are more than usual, unless they are far too many."""
_MOST_FAMILIES = 20_000

_SAMPLE = """
CREATE VIEW compared AS FROM documents WHERE coalesce(presence, 'compared') = 'compared';
CREATE TABLE sampled AS
SELECT doc_id, labels, row_number() OVER (ORDER BY hash(doc_id), doc_id)::INT AS doc
FROM (FROM compared ORDER BY hash(doc_id), doc_id LIMIT {devices});
CREATE TABLE sample AS
SELECT doc, path, status, deviates, target_type, target_value, observed_type, observed_value,
    delta, allowed, unit, rule, waiver IS NOT NULL AS is_waived
FROM leaves JOIN sampled USING (doc_id)
"""
_COUNTS_OF_THE_COMPARED = """
CREATE VIEW counts AS
SELECT path,
    in_tolerance + out_of_tolerance + type_mismatch AS on_both_sides,
    out_of_tolerance + type_mismatch AS differing,
    type_mismatch AS mismatched,
    missing_in_observed - coalesce(others.missing, 0) AS missing,
    unexpected_in_observed - coalesce(others.unexpected, 0) AS unexpected,
    deviations - coalesce(others.deviating, 0) AS deviations,
    1 AS paths
FROM paths LEFT JOIN (
    SELECT path,
        count(*) FILTER (status = 'missing_in_observed') AS missing,
        count(*) FILTER (status = 'unexpected_in_observed') AS unexpected,
        count(*) FILTER (deviates) AS deviating
    FROM leaves ANTI JOIN compared USING (doc_id)
    WHERE {has_others}
    GROUP BY path
) others USING (path)
"""
_LABELS = "SELECT doc, unnest(map_keys(labels)) name, unnest(map_values(labels)) value FROM sampled"


class PathCounts(NamedTuple):
    """The rows of some paths, over all the devices that were compared."""

    on_both_sides: int
    differing: int
    """Those of them that are not in tolerance."""
    mismatched: int
    missing: int
    unexpected: int
    deviations: int
    paths: int


@dataclass(frozen=True)
class Group:
    """A family of paths, or one path of a family."""

    pattern: str
    counts: PathCounts
    rows: pl.DataFrame
    """Those in the sample that are not waived, as `described` gives them."""

    @cached_property
    def deviating(self) -> pl.DataFrame:
        return self.rows.filter("deviates")

    def share(self, rows: pl.DataFrame) -> float:
        """Takes some rows of the sample. Estimates their share of the rows that both sides have.

        It goes by the exact counts, as a report need not hold the rows that are in tolerance.
        """
        differing = int(self.rows["status"].is_in(["out_of_tolerance", "type_mismatch"]).sum())
        known = self.counts.differing / max(self.counts.on_both_sides, 1)
        return min(known * len(rows) / max(differing, 1), 1)


class Survey:
    """Leaves the table `families` in the database: every path with its counts and its family."""

    def __init__(self, db: duckdb.DuckDBPyConnection, manifest: Manifest) -> None:
        self.db, self.manifest = db, manifest
        self.only_deviations = manifest.only_deviations
        namings = [array for rules in manifest.rule_layers() for array in rules.arrays]
        self.named = PatternSet((naming.field for naming in namings), subtrees=False)
        db.execute(_SAMPLE.format(devices=_sample_size(manifest)))
        self.fleet, self.sampled = len(db.table("compared")), len(db.table("sampled"))
        self.folds = Folds.of(self._frame("SELECT doc, path FROM sample"), self.sampled, self.named)
        db.execute(
            _COUNTS_OF_THE_COMPARED.format(has_others=self.fleet < manifest.counts.documents)
        )
        db.execute(f"CREATE TABLE families AS {self.folds.with_families(db, 'counts')}")
        self.deviations: int = self._frame("SELECT deviations::BIGINT FROM families").sum().item()
        self.rows = self._frame(
            f"SELECT rows.*, pattern, family FROM {described('FROM sample')} rows"
            " JOIN families USING (path) ORDER BY doc"
        )
        self.families = self._counts("family", "families")
        self.paths = self._counts("pattern", "families SEMI JOIN sample USING (path)")
        pointers = manifest.layout.get("labels", {})
        labels = self._frame(_LABELS)
        names = labels["name"].unique()
        secret = [one for one in names if first_secret_name(f"{pointers.get(one)}/{one}")]
        self.labels = Labels(labels.filter(~pl.col("name").is_in(secret)))

    def groups(self) -> Iterator[Group]:
        """Yields the families that deviate in the sample."""
        rows = self.rows.filter(pl.col("deviates").any().over("family"), ~pl.col("is_waived"))
        return self._groups(rows, "family", self.families)

    def members(self, family: Group, fewest_rows: int) -> list[Group]:
        """Returns those of a family's paths that have enough rows to be judged by themselves."""
        least = fewest_rows * self.fleet / self.sampled
        found = family.rows["pattern"].unique()
        wanted = [
            one for one in found if one in self.paths and self.paths[one].on_both_sides >= least
        ]
        rows = family.rows.filter(pl.col("pattern").is_in(wanted))
        return list(self._groups(rows, "pattern", self.paths))

    def devices_with(self, group: Group) -> list[int]:
        """Returns the sample's devices that have the group's paths, as far as the report tells."""
        return [*range(1, self.sampled + 1)] if self.only_deviations else devices_in(group.rows)

    def _groups(
        self, rows: pl.DataFrame, by: str, counts: dict[str, PathCounts]
    ) -> Iterator[Group]:
        parts = rows.partition_by(by, as_dict=True)
        for (pattern,) in sorted(parts):
            if pattern in counts:
                yield Group(pattern, counts[pattern], parts[pattern,])

    def _counts(self, by: str, paths: str) -> dict[str, PathCounts]:
        sums = ", ".join(f"sum({name})" for name in PathCounts._fields)
        rows = self.db.execute(
            f"SELECT {by}, {sums} FROM {paths} GROUP BY {by}"
            f" ORDER BY sum(on_both_sides + missing + unexpected) DESC, {by} LIMIT {_MOST_FAMILIES}"
        )
        return {name: PathCounts(*counts) for name, *counts in rows.fetchall()}

    def _frame(self, query: str) -> pl.DataFrame:
        return pl.DataFrame(self.db.sql(query).to_arrow_table())


def devices_in(rows: pl.DataFrame) -> list[int]:
    return rows["doc"].unique().to_list()


def _sample_size(manifest: Manifest) -> int:
    counts = manifest.counts
    rows_a_device = sum(getattr(counts, name) for name in STATUS_NAMES) // counts.documents + 1
    affordable = min(_SAMPLED_DEVICES, _MOST_ROWS // rows_a_device)
    return max(_SAMPLED_ROWS // rows_a_device, affordable, 1)
