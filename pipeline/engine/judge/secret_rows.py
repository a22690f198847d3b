"""The very last step: takes every secret out of the judged rows."""

from collections.abc import Sequence

import numpy as np
import polars as pl
import pyarrow as pa

from pipeline.base.arrays.codes import Ints
from pipeline.base.vocabulary import MASK, SIDES
from pipeline.engine.batch_rules import BatchRules
from pipeline.engine.explode.table import LongTable
from pipeline.engine.frames import for_every_pair
from pipeline.rules.ruleset import Hides, Rule, Ruleset
from pipeline.secrets.secrecy import MAY_BE_JSON

_NUMBERED = "/~#([0-9]{1,18})$"


def without_secrets(
    rows: pl.DataFrame, rules: Sequence[Rule], table: LongTable, batch: BatchRules
) -> tuple[pl.DataFrame, pa.Array]:
    """Returns the rows and the words of their `path`."""
    if not batch.book.secrecy:
        return rows, table.paths
    hides = np.array([rule.hides for rule in rules], np.int8).take(rows["rule_id"].to_numpy())
    is_secret = rows.get_column("is_secret", default=pl.Series([False])).fill_null(False)
    for side in SIDES:
        values = rows.select("pair", "path", type=f"{side}_type", value=f"{side}_value")
        is_secret = are_secret(values, hides, batch) | is_secret
    return _without_secret_names(_without_values(rows, is_secret), table, batch)


def are_secret(values: pl.DataFrame, hides: Ints, batch: BatchRules) -> pl.Series:
    """Takes each value's `pair`, `path` and `type`, and what its path `hides`."""
    is_string = values["type"].eq_missing("string")
    is_secret = pl.Series(hides == Hides.ALL) | (is_string & pl.Series(hides == Hides.STRINGS))
    row = (is_string & values["value"].str.contains(MAY_BE_JSON)).arg_true()
    texts = values[row].with_columns(row=row)
    texts = texts.with_columns(ruleset=batch.of_pair.take(texts["pair"].to_numpy()))
    distinct = texts.group_by("ruleset", "path", "value").agg("row")
    holds_a_secret = [
        batch.rulesets[ruleset].keeps_any(batch.book.secrecy.within(path, text))
        for ruleset, path, text in distinct.drop("row").iter_rows()
    ]
    if not any(holds_a_secret):
        return is_secret
    return is_secret.scatter(distinct.filter(holds_a_secret)["row"].explode().sort(), True)


def _without_values(rows: pl.DataFrame, is_secret: pl.Series) -> pl.DataFrame:
    if not is_secret.any():
        return rows

    def masked(side: str) -> pl.Expr:
        is_scalar = ~pl.col(f"{side}_type").is_in(["object", "array"])
        return pl.when(is_scalar & is_secret).then(pl.lit(MASK)).otherwise(f"{side}_value")

    return rows.with_columns(
        *(masked(side).alias(f"{side}_value") for side in SIDES),
        pl.when(~is_secret).then(pl.col("delta", "allowed")),
    )


def _without_secret_names(
    rows: pl.DataFrame, table: LongTable, batch: BatchRules
) -> tuple[pl.DataFrame, pa.Array]:
    """Returns the rows and the words of their `path`, with numbers for the names that are secret.

    The elements met by their real names, so `["a", "b"]` and `["b", "c"]` become `~#1`, which is
    missing, `~#2`, which both have, and `~#3`.
    """
    hidden = secret_elements(table, batch)
    if hidden.is_empty():
        return rows, table.paths
    rows = rows.with_columns(pl.col("path").cast(pl.String))
    # The deepest come first, while the names above them are still the real ones.
    for depth in hidden["depth"].unique().sort(descending=True):
        rows = rows.with_columns(path=_renamed(rows, hidden.filter(depth=depth), depth))
    paths = rows["path"].unique(maintain_order=True)
    return rows.cast({"path": pl.Enum(paths)}), paths.to_arrow().cast(table.paths.type)


def secret_elements(table: LongTable, batch: BatchRules) -> pl.DataFrame:
    """Returns each `pair` and `element` whose name has a secret in it, in order."""
    found = [pl.DataFrame(schema={"pair": pl.Int32, "path": pl.Int64})]
    if table.secret_elements is not None and len(table.secret_elements):
        known = for_every_pair(table.secret_elements, "template", table.template_of_pair)
        found.append(known.select("pair", pl.col("path").to_physical()))
    if table.names is not None and len(table.names):
        found.append(_named_by_secrets(table.names, table, batch))
    names = pl.concat(found, how="vertical_relaxed").unique(keep="first", maintain_order=True)
    element = pl.Series(table.paths)[names["path"]]
    return names.select("pair", element=element, depth=element.str.count_matches("/"))


def _named_by_secrets(names: pl.DataFrame, table: LongTable, batch: BatchRules) -> pl.DataFrame:
    names = for_every_pair(names, "template", table.template_of_pair)
    ruleset = batch.of_pair.take(names["pair"].to_numpy())
    sources = names.with_columns(path="source")
    hides = batch.ask(Ruleset.hides, ruleset, sources, table.paths)
    sources = sources.with_columns(path=pl.Series(table.paths)[names["source"]])
    return names.filter(are_secret(sources, hides, batch)).select("pair", "path")


def _renamed(rows: pl.DataFrame, hidden: pl.DataFrame, depth: int) -> pl.Series:
    """Numbers the hidden elements of one depth, after any of their array that have no name."""
    head, element, in_array = f"^((?:/[^/]*){{{depth}}})", pl.col("element"), ["pair", "array"]
    array = element.str.replace("/[^/]*$", "")
    found = rows.select("pair", "path", element=pl.col("path").str.extract(head))
    taken = (
        found.select("pair", array=array, taken=element.str.extract(_NUMBERED).cast(pl.Int64))
        .drop_nulls()
        .group_by(in_array)
        .max()
    )
    number = pl.col("taken").fill_null(0) + element.cum_count().over(in_array)
    shown = (
        hidden.with_columns(array=array)
        .join(taken, in_array, "left", maintain_order="left")
        .select("pair", "element", shown=pl.format("{}/~#{}", "array", number))
    )
    found = found.join(shown, ["pair", "element"], "left", maintain_order="left")
    below = pl.col("path").str.replace(head, "")
    return found.select(pl.coalesce(pl.col("shown") + below, "path")).to_series()
