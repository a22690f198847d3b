"""Finds the secrets that only the documents reveal, and has `secrets.masking` mask the rows."""

from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np
import polars as pl
import pyarrow as pa

from pipeline.engine.arrays import bytes_and_offsets
from pipeline.engine.batch_rules import BatchRules
from pipeline.engine.explode.table import LongTable
from pipeline.engine.frames import repeat_for_pairs
from pipeline.report.tables import SIDES
from pipeline.rules.effects import Effect, Outcome
from pipeline.rules.ruleset import Rule
from pipeline.secrets.masking import (
    MaskContext,
    are_among,
    are_secret,
    find_secret_flags,
    find_secret_variables,
    find_variables,
    map_distinct,
    mask,
)
from pipeline.secrets.secrecy import Secrecy


def mask_secrets(
    rows: pl.DataFrame, rules: Sequence[Rule], table: LongTable, batch_rules: BatchRules
) -> tuple[pl.DataFrame, pa.Array, list[Effect]]:
    """Returns the masked rows, the categories of their `path`, and what the patterns matched."""
    values = find_secret_values(table, batch_rules)
    effects = [
        Effect(pattern, Outcome.MATCHED_SECRET, count)
        for path, count in ([] if values is None else values["path"].value_counts().iter_rows())
        for pattern in batch_rules.book.matcher.rows.matching(path)
    ]
    elements = find_secret_elements(table, batch_rules, values)
    if "is_secret" in rows:
        # A value that is secret for one of the peers is secret in the target of all.
        of_peers = rows.filter("is_secret").select("pair", pl.col("path").cast(pl.String))
        values = of_peers if values is None else pl.concat([values, of_peers])
    known = MaskContext("pair", hides_of(rows, rules), values, elements)
    masked = mask(rows, batch_rules.book.secrecy, known)
    if elements is None:
        return masked, table.paths, effects
    categories = cast(pl.Enum, masked["path"].dtype).categories
    return masked, categories.to_arrow().cast(table.paths.type), effects


def hides_of(rows: pl.DataFrame, rules: Sequence[Rule]) -> pl.Series:
    """Returns what each row's rule hides, as a `Hides`."""
    hides = np.array([rule.hides for rule in rules], np.int8)
    return pl.Series(hides.take(rows["rule_id"].to_numpy()))


def find_secret_values(table: LongTable, batch_rules: BatchRules) -> pl.DataFrame | None:
    """Returns each `pair` and `path` that a neighbouring name or flag makes secret, on either side.

    It searches the documents, as a name or a flag that is ignored has no row.
    """
    secrecy = batch_rules.book.secrecy
    found = [*_beside_secret_names(table, secrecy), *_after_secret_flags(table, secrecy)]
    return pl.concat(found) if found else None


def _beside_secret_names(table: LongTable, secrecy: Secrecy) -> Iterator[pl.DataFrame]:
    named = find_variables(pl.Series(table.paths), secrecy)
    if named.is_empty():
        return
    is_a_name = pl.col("path").is_in(named["name"].to_list()) & (pl.col("type") == "string")
    for side in SIDES:
        nodes = getattr(table, side).filter(is_a_name).select("template", "path", "slot")
        rows = repeat_for_pairs(nodes, "template", table.template_of_pair)
        names = rows.select("pair", "path", value=_values_at(table, side, rows, "slot"))
        yield find_secret_variables(names, named, "pair")


def _after_secret_flags(table: LongTable, secrecy: Secrecy) -> Iterator[pl.DataFrame]:
    """Yields the values that follow a flag such as `--password`.

    It goes by slots, as the paths in an `unordered` array do not say what came next.
    """
    # NumPy finds the values that start with a dash in a third of the time that Arrow takes.
    text, cuts = bytes_and_offsets(values := table.documents.pool)
    if not (
        flags := find_secret_flags(values.filter(text.take(cuts[:-1], mode="clip") == ord("-")))
    ):
        return
    for side in SIDES:
        nodes = _after_strings(getattr(table, side))
        rows = repeat_for_pairs(nodes, "template", table.template_of_pair)
        rows = rows.filter(_values_at(table, side, rows, "flag").is_in(flags))
        rows = rows.filter(~_values_at(table, side, rows, "slot").str.starts_with("-"))
        yield rows.filter(~map_distinct(secrecy.is_exempt, rows[["path"]])).select("pair", "path")


def _after_strings(nodes: pl.DataFrame) -> pl.DataFrame:
    """Returns the scalars that follow a string in an array, with that string's slot as `flag`."""
    path, slot, in_array = pl.col("path").cast(pl.String), pl.col("slot"), ["template", "array"]
    arrays = nodes.filter(type="array").select("template", array=path)
    scalars = nodes.filter(slot >= 0).with_columns(path, array=path.str.replace("/[^/]*$", ""))
    elements = scalars.join(arrays, in_array, "semi")
    strings = elements.filter(type="string").select(*in_array, flag=slot, slot=slot + 1)
    return elements.join(strings, [*in_array, "slot"]).select("template", "path", "slot", "flag")


def _values_at(table: LongTable, side: str, rows: pl.DataFrame, slot: str) -> pl.Series:
    return table.documents.values_of(side, rows["pair"].to_numpy(), rows[slot].to_numpy())


def find_secret_elements(
    table: LongTable, batch_rules: BatchRules, values: pl.DataFrame | None
) -> pl.DataFrame | None:
    """Returns each `pair` and `element` whose name has a secret in it, in order."""
    found = []
    if table.known_secret_elements is not None and len(table.known_secret_elements):
        known = repeat_for_pairs(table.known_secret_elements, "template", table.template_of_pair)
        found.append(known.select("pair", pl.col("path").to_physical()))
    if table.names is not None:
        found.append(_named_by_secrets(table.names, table, batch_rules, values))
    if not any(map(len, found)):
        return None
    names = pl.concat(found, how="vertical_relaxed").unique(keep="first", maintain_order=True)
    return names.select("pair", element=pl.Series(table.paths)[names["path"]])


def _named_by_secrets(
    names: pl.DataFrame, table: LongTable, batch_rules: BatchRules, values: pl.DataFrame | None
) -> pl.DataFrame:
    """Returns the elements named by a secret. Each template is checked once, for all its pairs."""
    ruleset = table.per_template(batch_rules.of_pair).take(names["template"].to_numpy())
    sources = names.with_columns(path="source")
    hides = batch_rules.hides(ruleset, sources, table.paths)
    paths = pl.Series(table.paths)[names["source"]]
    is_secret = are_secret([sources.with_columns(path=paths)], hides, batch_rules.book.secrecy)
    names = names.select("template", element="path", path=paths, is_secret=is_secret)
    may_be_secret = is_secret | paths.is_in([] if values is None else values["path"].implode())
    names = repeat_for_pairs(names.filter(may_be_secret), "template", table.template_of_pair)
    secret = names.filter(names["is_secret"] | are_among(names, values))
    return secret.select("pair", path="element")
