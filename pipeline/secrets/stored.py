"""Masks a table that was stored under fewer secrets. Only its rows tell what its documents were."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cache

import polars as pl
import pyarrow as pa

from pipeline.report.format import ArrayNames
from pipeline.secrets.defaults import MAY_BE_A_VARIABLE, SECRET_TEXT
from pipeline.secrets.masking import (
    FIGURES,
    VALUES,
    Known,
    are_among,
    ask,
    beside_secret_names,
    mask,
    named_values,
    secret_flags,
    side_of,
)
from pipeline.secrets.secrecy import MAY_BE_JSON, Hides, Secrecy
from pipeline.syntax.patterns import PatternSet, Place, first_use
from pipeline.syntax.pointers import escape, unescape

_MAY_CHANGE = ["path", *VALUES, *FIGURES, "expected"]
_READ = ["doc_id", "target_type", "observed_type", *_MAY_CHANGE]
_OWNER = "owner"
_SHORTEST_NAME = 4
"""A shorter value may equal its index by chance."""


class StoredSecrecy:
    def __init__(self, secrecy: Secrecy, arrays: Iterable[ArrayNames], lacks_names: bool) -> None:
        """`arrays` are the entries that named elements when the tables were written.

        A table that `lacks_names` may have a value without the name beside it.
        """
        self._secrecy, self._lacks_names = secrecy, lacks_names
        self._sources = defaultdict[str, set[str]](set)
        """For each pattern of `arrays`: the paths, from an element, of the values that name it."""
        for array in arrays:
            self._sources[array.field] |= {f"/{escape(key)}" for key in array.members} or {""}
        self._arrays = PatternSet(self._sources, subtrees=False)
        self._sources_in = cache(self._sources_of_elements)

    def mask(self, table: pa.Table) -> pa.Table:
        """Returns the table itself if it has no secret. Its labels are left as they are."""
        if "path" not in table.column_names or not len(table):
            return table
        rows = pl.DataFrame(table.select([name for name in _READ if name in table.column_names]))
        rows = rows.with_columns(_owners(table))
        shown = mask(rows, self._secrecy, self._known(rows))
        for name in _MAY_CHANGE:
            if name in rows and not shown[name].equals(rows[name]):
                index, field = table.column_names.index(name), table.field(name)
                table = table.set_column(index, field, shown[name].to_arrow().cast(field.type))
        return table

    def _known(self, rows: pl.DataFrame) -> Known:
        paths = rows["path"].unique()
        hides = self._hides(rows["path"], paths)
        sides = [side_of(rows, name).with_columns(rows[_OWNER]) for name in VALUES if name in rows]
        values = self._beside_secret_names(sides, paths) if sides else None
        elements = pl.concat(
            [self._named_by_secrets(rows, paths, values)]
            + [self._named_by_their_values(side.filter(hides > 0)) for side in sides]
        )
        return Known(_OWNER, hides, values, elements.unique(maintain_order=True))

    def _hides(self, path: pl.Series, distinct: pl.Series) -> pl.Series:
        some = distinct.filter(self._secrecy.may_hide(distinct))
        hides = [self._secrecy.cover(self._place(one)).hides for one in some]
        return path.replace_strict(some, pl.Series(hides, dtype=pl.Int8), default=Hides.NOTHING)

    def _beside_secret_names(self, sides: list[pl.DataFrame], paths: pl.Series) -> pl.DataFrame:
        named, path = named_values(paths, self._secrecy), pl.col("path")
        names = pl.concat(side.filter(path.is_in(named["name"].implode())) for side in sides)
        found = beside_secret_names(names, named, _OWNER)
        found = pl.concat([found, *map(self._after_secret_flags, sides)])
        if not self._lacks_names:
            return found
        variables = sides[0].select(_OWNER, "path").filter(path.str.contains(MAY_BE_A_VARIABLE))
        with_a_name = names.select(_OWNER, name=path).join(named, "name").drop("name")
        nameless = variables.filter(~are_among(variables, with_a_name))
        return pl.concat([found, nameless.filter(~ask(self._secrecy.shows, nameless[["path"]]))])

    def _after_secret_flags(self, side: pl.DataFrame) -> pl.DataFrame:
        path, value = pl.col("path"), pl.col("value")
        flags = side.filter(value.is_in(secret_flags(side["value"].to_arrow())))
        index = path.str.extract("/([0-9]{1,18})$").cast(pl.Int64)
        following = flags.select(
            _OWNER, path=pl.format("{}{}", path.str.replace("[^/]*$", ""), index + 1)
        )
        found = side.join(following, [_OWNER, "path"], "semi").filter(~value.str.starts_with("-"))
        return found.filter(~ask(self._secrecy.shows, found[["path"]])).select(_OWNER, "path")

    def _named_by_secrets(
        self, rows: pl.DataFrame, paths: pl.Series, values: pl.DataFrame | None
    ) -> pl.DataFrame:
        """Returns each owner and `element` whose name was made of a secret, as the rows come."""
        named = self._named_elements(paths)
        name = pl.col("element").str.extract("([^/]*)$").str.replace_all("~1", "/", literal=True)
        may_be_secret = name.str.contains(SECRET_TEXT) | name.str.contains(MAY_BE_JSON)
        may_be_secret |= self._secrecy.may_hide(named["source"])
        some = named.filter(may_be_secret)
        secret = some.filter(ask(self._is_secret_name, some["element", "source"]))
        if values is not None:
            by_a_value = named.filter(pl.col("source").is_in(values["path"].implode()))
            secret = pl.concat([secret, by_a_value])
        found = rows[_OWNER, "path"].join(secret, "path", maintain_order="left")
        return found.select(_OWNER, "element")

    def _named_elements(self, paths: pl.Series) -> pl.DataFrame:
        """Returns each `path` with each named `element` that it lies in, and each `source`."""
        found = [pl.DataFrame(schema=dict.fromkeys(("path", "element", "source"), pl.String))]
        rows, depth = pl.DataFrame({"path": paths if self._sources else paths.clear()}), 1
        while len(rows):
            parts = pl.col("path").str.extract_groups(
                f"^(?<array>(?:/[^/]*){{{depth}}})(?<n>/[^/]*)"
            )
            rows = rows.select("path", parts.struct.unnest()).drop_nulls()
            members = [(at, key) for at in rows["array"].unique() for key in self._sources_in(at)]
            sources = pl.DataFrame(members, {"array": pl.String, "key": pl.String}, orient="row")
            element = pl.col("array") + pl.col("n")
            named = rows.join(sources, "array").filter(~pl.col("n").str.starts_with("/~#"))
            found.append(named.select("path", element=element, source=element + pl.col("key")))
            depth += 1
        return pl.concat(found)

    def _named_by_their_values(self, values: pl.DataFrame) -> pl.DataFrame:
        """Not every date lists its `unordered` arrays, but a `/keys/k1` that is `k1` tells."""
        value = pl.col("value").str.replace_all("~", "~0").str.replace_all("/", "~1")
        name = pl.col("path").str.extract("/.*/([^/]*?)(?:~#[0-9]+)?$")
        is_its_value = name.str.to_lowercase() == value.str.to_lowercase()
        found = values.filter(is_its_value, value.str.len_bytes() >= _SHORTEST_NAME)
        arrays = found.select(pl.col("path").str.replace("/[^/]*$", ""))
        is_in_a_secret = ask(lambda array: self._secrecy.hides(self._place(array)), arrays)
        return found.filter(is_in_a_secret).select(_OWNER, element="path")

    def _is_secret_name(self, element: str, source: str) -> bool:
        name = unescape(first_use(element.rpartition("/")[2]))
        return self._secrecy.hides(self._place(source), name)

    def _sources_of_elements(self, array: str) -> set[str]:
        patterns = self._arrays.matching(array, Place.of_any_shape(array).folded)
        return {source for pattern in patterns for source in self._sources[pattern]}

    def _place(self, path: str) -> Place:
        """A number is taken for an index, as some devices may have gone by other rules."""
        segments, names = path.split("/"), 0
        for depth in range(1, len(segments) - 1) if self._sources else ():
            is_named = self._sources_in("/".join(segments[: depth + 1]))
            names |= bool(is_named and not segments[depth + 1].isdigit()) << depth
        return Place(path, names)


def _owners(table: pa.Table) -> pl.Series:
    """A row is of a device, of a group of peers, or of the whole fleet."""
    if "doc_id" in table.column_names:
        return pl.Series(_OWNER, table["doc_id"])
    if "labels" in table.column_names:
        return pl.Series(_OWNER, map(str, table["labels"].to_pylist()), pl.String)
    return pl.Series(_OWNER, [""]).new_from_index(0, len(table))
