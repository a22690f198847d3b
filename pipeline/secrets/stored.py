"""Masks a table that was stored under fewer secrets, inferring its documents from its rows."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cache

import polars as pl
import pyarrow as pa

from pipeline.report.format import NamedArray
from pipeline.secrets.defaults import MAY_BE_A_VARIABLE, SECRET_TEXT
from pipeline.secrets.masking import (
    DERIVED_COLUMNS,
    VALUE_COLUMNS,
    MaskContext,
    are_among,
    find_secret_flags,
    find_secret_variables,
    find_variables,
    map_distinct,
    mask,
    select_side,
)
from pipeline.secrets.secrecy import MAY_BE_JSON, MaskLevel, Secrecy
from pipeline.syntax.patterns import PatternSet, Place, strip_repeats
from pipeline.syntax.pointers import escape, unescape

_MASKED_COLUMNS = ["path", *VALUE_COLUMNS, *DERIVED_COLUMNS, "expected"]
_COLUMNS = ["doc_id", "target_type", "observed_type", *_MASKED_COLUMNS]
_OWNER = "owner"
_MIN_NAME_LENGTH = 4
"""The shortest value that counts as its element's name. A shorter one may equal its index."""


class StoredSecrecy:
    def __init__(self, secrecy: Secrecy, arrays: Iterable[NamedArray], lacks_names: bool) -> None:
        """`arrays` are the entries that named elements when the tables were written.

        `lacks_names` means that a table may have a variable's value without the row of its name.
        """
        self._secrecy, self._lacks_names = secrecy, lacks_names
        self._sources = defaultdict[str, set[str]](set)
        """For each pattern of `arrays`: the paths, within an element, of the values naming it."""
        for array in arrays:
            self._sources[array.field] |= {f"/{escape(key)}" for key in array.members} or {""}
        self._arrays = PatternSet(self._sources, subtrees=False)
        self._sources_in = cache(self._sources_of_elements)

    def mask(self, table: pa.Table) -> pa.Table:
        """Masks all but the labels. Returns the table itself if it has no secret."""
        if "path" not in table.column_names or not len(table):
            return table
        rows = pl.DataFrame(table.select([name for name in _COLUMNS if name in table.column_names]))
        rows = rows.with_columns(_owners(table))
        masked = mask(rows, self._secrecy, self._infer_context(rows))
        for name in _MASKED_COLUMNS:
            if name in rows and not masked[name].equals(rows[name]):
                index, field = table.column_names.index(name), table.field(name)
                table = table.set_column(index, field, masked[name].to_arrow().cast(field.type))
        return table

    def _infer_context(self, rows: pl.DataFrame) -> MaskContext:
        paths = rows["path"].unique()
        hides = self._mask_levels(rows["path"], paths)
        owner = rows[_OWNER]
        sides = [
            select_side(rows, name).with_columns(owner) for name in VALUE_COLUMNS if name in rows
        ]
        values = self._secret_values(sides, paths) if sides else None
        elements = pl.concat(
            [self._named_by_secrets(rows, paths, values)]
            + [self._named_by_their_values(side.filter(hides > 0)) for side in sides]
        )
        return MaskContext(_OWNER, hides, values, elements.unique(maintain_order=True))

    def _mask_levels(self, path: pl.Series, distinct: pl.Series) -> pl.Series:
        candidates = distinct.filter(self._secrecy.may_hide(distinct))
        levels = [self._secrecy.reasons_at(self._place(one)).hides for one in candidates]
        by_candidate = pl.Series(levels, dtype=pl.Int8)
        return path.replace_strict(candidates, by_candidate, default=MaskLevel.NOTHING)

    def _secret_values(self, sides: list[pl.DataFrame], paths: pl.Series) -> pl.DataFrame:
        named, path = find_variables(paths, self._secrecy), pl.col("path")
        names = pl.concat(side.filter(path.is_in(named["name"].implode())) for side in sides)
        found = find_secret_variables(names, named, _OWNER)
        found = pl.concat([found, *map(self._secret_arguments, sides)])
        if not self._lacks_names:
            return found
        variables = sides[0].select(_OWNER, "path").filter(path.str.contains(MAY_BE_A_VARIABLE))
        with_a_name = names.select(_OWNER, name=path).join(named, "name").drop("name")
        nameless = variables.filter(~are_among(variables, with_a_name))
        return pl.concat([found, self._drop_exempt(nameless)])

    def _drop_exempt(self, rows: pl.DataFrame) -> pl.DataFrame:
        return rows.filter(~map_distinct(self._secrecy.is_exempt, rows[["path"]]))

    def _secret_arguments(self, side: pl.DataFrame) -> pl.DataFrame:
        path, value = pl.col("path"), pl.col("value")
        flags = side.filter(value.is_in(find_secret_flags(side["value"].to_arrow())))
        index = path.str.extract("/([0-9]{1,18})$").cast(pl.Int64)
        following = flags.select(
            _OWNER, path=pl.format("{}{}", path.str.replace("[^/]*$", ""), index + 1)
        )
        found = side.join(following, [_OWNER, "path"], "semi").filter(~value.str.starts_with("-"))
        return self._drop_exempt(found).select(_OWNER, "path")

    def _named_by_secrets(
        self, rows: pl.DataFrame, paths: pl.Series, values: pl.DataFrame | None
    ) -> pl.DataFrame:
        """Returns each owner and `element` whose name was made from a secret, in row order."""
        named = self._named_elements(paths)
        name = pl.col("element").str.extract("([^/]*)$").str.replace_all("~1", "/", literal=True)
        may_be_secret = name.str.contains(SECRET_TEXT) | name.str.contains(MAY_BE_JSON)
        may_be_secret |= self._secrecy.may_hide(named["source"])
        candidates = named.filter(may_be_secret)
        secret = candidates.filter(
            map_distinct(self._is_secret_name, candidates["element", "source"])
        )
        if values is not None:
            by_a_value = named.filter(pl.col("source").is_in(values["path"].implode()))
            secret = pl.concat([secret, by_a_value])
        found = rows[_OWNER, "path"].join(secret, "path", maintain_order="left")
        return found.select(_OWNER, "element")

    def _named_elements(self, paths: pl.Series) -> pl.DataFrame:
        """Returns each `path` with every named `element` above it and that name's `source`."""
        found = [pl.DataFrame(schema=dict.fromkeys(("path", "element", "source"), pl.String))]
        rows, depth = pl.DataFrame({"path": paths if self._sources else paths.clear()}), 1
        while len(rows):
            regex = f"^(?<array>(?:/[^/]*){{{depth}}})(?<n>/[^/]*)"
            groups = pl.col("path").str.extract_groups(regex)
            rows = rows.select("path", groups.struct.unnest()).drop_nulls()
            members = [(at, key) for at in rows["array"].unique() for key in self._sources_in(at)]
            sources = pl.DataFrame(members, {"array": pl.String, "key": pl.String}, orient="row")
            element = pl.col("array") + pl.col("n")
            named = rows.join(sources, "array").filter(~pl.col("n").str.starts_with("/~#"))
            found.append(named.select("path", element=element, source=element + pl.col("key")))
            depth += 1
        return pl.concat(found)

    def _named_by_their_values(self, values: pl.DataFrame) -> pl.DataFrame:
        """Finds `unordered` elements, which some dates do not list: `/keys/abcd` is `abcd`."""
        value = pl.col("value").str.replace_all("~", "~0").str.replace_all("/", "~1")
        name = pl.col("path").str.extract("/.*/([^/]*?)(?:~#[0-9]+)?$")
        is_its_value = name.str.to_lowercase() == value.str.to_lowercase()
        found = values.filter(is_its_value, value.str.len_bytes() >= _MIN_NAME_LENGTH)
        arrays = found.select(pl.col("path").str.replace("/[^/]*$", ""))
        is_in_a_secret = map_distinct(lambda array: self._secrecy.hides(self._place(array)), arrays)
        return found.filter(is_in_a_secret).select(_OWNER, element="path")

    def _is_secret_name(self, element: str, source: str) -> bool:
        name = unescape(strip_repeats(element.rpartition("/")[2]))
        return self._secrecy.hides(self._place(source), name)

    def _sources_of_elements(self, array: str) -> set[str]:
        patterns = self._arrays.matching(array, Place.assuming_names(array).folded)
        return {source for pattern in patterns for source in self._sources[pattern]}

    def _place(self, path: str) -> Place:
        """Returns a path's place. A number is an index, as some devices may have other rules."""
        segments, names = path.split("/"), 0
        for depth in range(1, len(segments) - 1) if self._sources else ():
            is_named = self._sources_in("/".join(segments[: depth + 1]))
            names |= bool(is_named and not segments[depth + 1].isdigit()) << depth
        return Place(path, names)


def _owners(table: pa.Table) -> pl.Series:
    """Returns what each row belongs to: a device, a group of peers, or the whole fleet."""
    if "doc_id" in table.column_names:
        return pl.Series(_OWNER, table["doc_id"])
    if "labels" in table.column_names:
        return pl.Series(_OWNER, map(str, table["labels"].to_pylist()), pl.String)
    return pl.Series(_OWNER, [""]).new_from_index(0, len(table))
