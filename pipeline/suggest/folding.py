"""Folds array positions and generated keys into wildcards. Paths that fold alike are a family.

>>> paths = pl.DataFrame({"doc": [0, 0, 1], "path": ["/s/0/c", "/s/1/c", "/mode"]})
>>> folds = Folds.of(paths, devices=2, named=PatternSet([]))
>>> folds.step("/s", "7"), folds.step("/s/*", "c")
('/s/*', '/s/*/c')
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import duckdb
import polars as pl
import pyarrow as pa

from pipeline.base.patterns import PatternSet
from pipeline.base.pointers import ancestors
from pipeline.suggest.proposals import A_FEW

_MANY_KEYS = 20
_DIGITS = re.compile("[0-9]+")
_MADE_UP = re.compile(".*[0-9].*|[a-fA-F:-]{6,}", re.DOTALL)

_ONE_LEVEL = """
SELECT found.* REPLACE (
    CASE WHEN NOT list_contains(kept, keys[{depth} + 1])
        THEN keys[:{depth}] || ['*'] || keys[{depth} + 2:] ELSE keys
    END AS keys
)
FROM ({found}) found
LEFT JOIN folds ON container = if(len(keys) > {depth}, array_to_string(keys[:{depth}], '/'), NULL)
"""


def literal(key: str) -> str:
    return "~2" if key == "*" else key


@dataclass
class Folds:
    kept: dict[str, frozenset[str]] = field(default_factory=dict)
    """Each container whose keys fold, as a pattern, with the keys that do not."""
    arrays: set[str] = field(default_factory=set)
    """Those of them that are arrays."""

    @classmethod
    def of(cls, rows: pl.DataFrame, devices: int, named: PatternSet) -> Self:
        """Takes the `doc` and `path` of a sample of `devices`, and the arrays that go by name."""
        folds, depth = cls(), 0
        paths = rows.group_by("path").agg("doc").with_columns(container=pl.lit(""))
        while len(paths):
            depth += 1
            key = pl.col("path").str.split("/").list.get(depth, null_on_oob=True)
            paths = paths.with_columns(key=key).drop_nulls("key")
            by_key = paths.explode("doc").group_by("container", "key")
            keys = by_key.agg(pl.col("doc").n_unique(), pl.col("path").first())
            for container, names, uses, examples in keys.group_by("container").all().iter_rows():
                is_named = bool(named.matching("/".join(examples[0].split("/")[:depth])))
                folds._decide(container, dict(zip(names, uses, strict=True)), devices, is_named)
            steps = map(folds.step, paths["container"], paths["key"])
            paths = paths.with_columns(container=pl.Series(steps, dtype=pl.String))
        return folds

    def step(self, container: str, key: str) -> str:
        is_folded = container in self.kept and literal(key) not in self.kept[container]
        return f"{container}/{'*' if is_folded else literal(key)}"

    def lies_in_an_array(self, family: str) -> bool:
        return not self.arrays.isdisjoint(ancestors(family))

    def with_families(self, db: duckdb.DuckDBPyConnection, table: str) -> str:
        """Returns a query that gives each path in a table its own `pattern` and its `family`."""
        folds = {"container": list(self.kept), "kept": list(map(sorted, self.kept.values()))}
        schema = pa.schema({"container": pa.string(), "kept": pa.list_(pa.string())})
        db.from_arrow(pa.table(folds, schema)).create("folds")
        found = f"""SELECT *, [if(key = '*', '~2', key) FOR key IN split(path, '/')] AS keys,
            array_to_string(keys, '/') AS pattern FROM {table}"""
        for depth in sorted({container.count("/") + 1 for container in self.kept}):
            found = _ONE_LEVEL.format(found=found, depth=depth)
        return f"SELECT * EXCLUDE (keys), array_to_string(keys, '/') AS family FROM ({found})"

    def _decide(self, container: str, uses: Mapping[str, int], devices: int, named: bool) -> None:
        """`uses` has the number of devices with each key."""
        if container and (named or all(map(_DIGITS.fullmatch, uses))):
            self.arrays.add(container)
            self.kept[container] = frozenset()
        elif len(uses) > 2 and len({_DIGITS.sub("0", key) for key in uses}) == 1:
            self.kept[container] = frozenset()
        elif (kept := _among_generated(uses, devices)) is not None:
            self.kept[container] = frozenset(map(literal, kept))


def _among_generated(uses: Mapping[str, int], devices: int) -> list[str] | None:
    """If a container has many keys that few devices share, returns its others."""
    rare = [key for key, count in uses.items() if count <= max(A_FEW * devices, 1)]
    if len(rare) < _MANY_KEYS:
        return None
    if 2 * sum(map(bool, map(_MADE_UP.fullmatch, rare))) > len(rare):
        # Among addresses and serial numbers, a word that some devices share is a key of its own.
        least = 3.0
    elif 2 * sum(uses[key] for key in rare) > sum(uses.values()):
        least = A_FEW * devices
    else:
        # A mixed fleet has many rare words too, but beside those that are common.
        return None
    return [key for key, count in uses.items() if count > least and not _MADE_UP.fullmatch(key)]
