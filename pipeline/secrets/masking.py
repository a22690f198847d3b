"""Masks a table of rows: those that the engine has just judged, or those of a stored file.

>>> from pipeline.report.format import Secrets
>>> rows = pl.DataFrame({"doc_id": "a", "path": ["/psk", "/hub"], "observed_value": ["x", "y"]})
>>> known = Known("doc_id", hides=pl.Series([Hides.STRINGS_AND_NUMBERS, Hides.NOTHING]))
>>> mask(rows, Secrecy(Secrets()), known)["observed_value"].to_list()
['***', 'y']
"""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.report.tables import MASK, SIDES
from pipeline.secrets.defaults import MAY_BE_NAMED, SECRET_TEXT, is_secret_name
from pipeline.secrets.secrecy import MAY_BE_JSON, Hides, Secrecy

VALUES = [f"{when}{side}_value" for when in ("", "previous_") for side in SIDES]
FIGURES = ["delta", "allowed", "size"]
"""What is worked out from the values, and so would give them away."""

_NAME_MEMBER = "(?i)/(?:name|key)$"
_VALUE_MEMBER = re.compile("(?i)/values?(?=/|$)")
_FLAG = "^--?[A-Za-z][A-Za-z0-9_.-]*$"
_NUMBERED = "/~#([0-9]{1,18})$"
_TYPES = {"true": "boolean", "false": "boolean", "null": "null", "{}": "object", "[]": "array"}


class Known(NamedTuple):
    """What one row by itself does not tell."""

    owner: str
    """The column that tells the documents apart."""
    hides: pl.Series
    """For each row: what its path `Hides`."""
    values: pl.DataFrame | None = None
    """The owner and the `path` of more rows that are secret."""
    elements: pl.DataFrame | None = None
    """The owner and the path of each `element` whose name is secret, in their order."""


def mask(rows: pl.DataFrame, secrecy: Secrecy, known: Known) -> pl.DataFrame:
    """Takes rows with a `path`, and any of the other columns of `leaves` or of the history."""
    sides = {name: side_of(rows, name) for name in VALUES if name in rows}
    is_secret = are_among(rows, known.values) | are_secret(sides.values(), known.hides, secrecy)
    if is_secret.any():
        row = is_secret.arg_true()
        hides_all = known.hides[row] == Hides.ALL
        for name, values in sides.items():
            types = values["type"][row]
            is_other_scalar = hides_all & types.is_in(["boolean", "null"])
            hidden = row.filter(types.is_in(["string", "number"]) | is_other_scalar)
            rows = rows.with_columns(rows[name].clone().scatter(hidden, MASK))
        rows = rows.with_columns(pl.when(~is_secret).then(name) for name in FIGURES if name in rows)
    if "expected" in rows and rows["expected"].count():
        rows = _without_conditions(rows, is_secret | (known.hides != Hides.NOTHING))
    if known.elements is not None and len(known.elements):
        rows = _without_names(rows, known.elements, known.owner)
    return rows


def side_of(rows: pl.DataFrame, column: str) -> pl.DataFrame:
    """Returns `path`, `value` and `type`. A table that does not keep the type has it guessed."""
    value = rows[column].alias("value")
    if (name := column.replace("_value", "_type")) in rows:
        return pl.DataFrame([rows["path"], value, rows[name].alias("type")])
    is_number = value.cast(pl.Float64, strict=False).is_not_null()
    other = pl.when(is_number).then(pl.lit("number")).when(value.is_not_null())
    type_ = pl.lit(value).replace_strict(_TYPES, default=other.then(pl.lit("string")))
    return pl.DataFrame([rows["path"], value]).with_columns(type=type_)


def are_secret(sides: Iterable[pl.DataFrame], hides: pl.Series, secrecy: Secrecy) -> pl.Series:
    """Takes the `path`, `type` and `value` of each side of rows, and what each path `Hides`."""
    is_secret, earlier = hides == Hides.ALL, None
    for side in sides:
        is_string = side["type"].eq_missing("string")
        if hides.max():
            is_secret |= is_string & (hides >= Hides.STRINGS)
            is_secret |= side["type"].eq_missing("number") & (hides >= Hides.STRINGS_AND_NUMBERS)
        # Most rows have one text on both sides, which is looked into once.
        is_new = is_string if earlier is None else is_string & side["value"].ne_missing(earlier)
        strings, earlier = side["value"].filter(is_new), side["value"]
        if (found := strings.str.contains(SECRET_TEXT)).any():
            row = is_new.arg_true().filter(found)
            is_shown = ask(secrecy.shows, side[["path"]][row])
            is_secret = is_secret.scatter(row.filter(~is_shown), True)
        if secrecy.patterns and (found := strings.str.contains(MAY_BE_JSON)).any():
            row = is_new.arg_true().filter(found)
            is_within = ask(secrecy.is_within, side["path", "value"][row])
            is_secret = is_secret.scatter(row.filter(is_within), True)
    return is_secret


def are_among(rows: pl.DataFrame, places: pl.DataFrame | None) -> pl.Series:
    """`places` has some of the columns of `rows`, `path` among them."""
    found = pl.Series([False]).new_from_index(0, len(rows))
    if places is None or places.is_empty():
        return found
    places = places.cast(rows[places.columns].schema, strict=False)
    some = rows[places.columns].with_row_index("row")
    some = some.filter(pl.col("path").is_in(places["path"].unique().implode()))
    return found.scatter(some.join(places, places.columns, "semi")["row"].sort(), True)


def named_values(paths: pl.Series, secrecy: Secrecy) -> pl.DataFrame:
    """Takes distinct paths. Returns each `path` in a `value` with the `name` that is beside that.

    >>> from pipeline.report.format import Secrets
    >>> paths = pl.Series(["/env/0/name", "/env/0/value", "/site/name", "/dial/value"])
    >>> named_values(paths, Secrecy(Secrets())).rows()
    [('/env/0/name', '/env/0/value')]
    """
    names: dict[str, list[str]] = {}
    for name in paths.filter(paths.str.contains(_NAME_MEMBER)):
        names.setdefault(name.rpartition("/")[0], []).append(name)
    found = [
        (name, path)
        for path in (paths.filter(paths.str.contains("(?i)/value")) if names else ())
        for member in _VALUE_MEMBER.finditer(path)
        for name in names.get(path[: member.start()], ())
        if not secrecy.shows(path)
    ]
    return pl.DataFrame(found, {"name": pl.String, "path": pl.String}, orient="row")


def beside_secret_names(names: pl.DataFrame, named: pl.DataFrame, owner: str) -> pl.DataFrame:
    """Returns the owner and the `path` of the values whose names are those of secrets.

    `names` has the owner, the `path` and the `value` of each, and `named` is from `named_values`.
    """
    texts = names["value"].unique()
    secret = list(filter(is_secret_name, texts.filter(texts.str.contains(MAY_BE_NAMED))))
    names = names.filter(pl.col("value").is_in(secret))
    names = names.select(owner, name=pl.col("path").cast(pl.String))
    return names.join(named, "name").select(owner, "path")


def secret_flags(texts: pa.Array) -> list[str]:
    """Returns those that make the next argument a secret, unless that starts with a dash too.

    >>> secret_flags(pa.array(["--db-password", "password", "--port", "-1"]))
    ['--db-password']
    """
    dashed = texts.filter(pc.starts_with(texts, "-"))
    flags = dashed.filter(pc.match_substring_regex(dashed, _FLAG)).unique().cast(pa.large_string())
    return [flag for flag in flags.to_pylist() if is_secret_name(flag.lstrip("-"))]


def ask(question: Callable[..., bool], arguments: pl.DataFrame) -> pl.Series:
    """Asks once for each distinct row."""
    distinct = arguments.unique()
    answers = pl.Series("answer", [question(*row) for row in distinct.iter_rows()], pl.Boolean)
    answered = distinct.with_columns(answers)
    return arguments.join(answered, arguments.columns, "left", maintain_order="left")["answer"]


def _without_conditions(rows: pl.DataFrame, is_secret: pl.Series) -> pl.DataFrame:
    """A condition may spell out the secret, unless it only asks whether one is there."""
    expected = rows["expected"]
    words = expected.unique().drop_nulls().cast(pl.String)
    telling = words.filter(~words.is_in(["present", "absent", MASK]))
    with_a_secret = telling.filter(telling.str.contains(SECRET_TEXT))
    tells = (is_secret & expected.is_in(telling.to_list())) | expected.is_in(list(with_a_secret))
    if not tells.any():
        return rows
    return _replaced(rows, expected.cast(pl.String).clone().scatter(tells.arg_true(), MASK))


def _without_names(rows: pl.DataFrame, elements: pl.DataFrame, owner: str) -> pl.DataFrame:
    """Gives the elements numbers in place of their names.

    They met by their real names, so `["a", "b"]` and `["b", "c"]` become `~#1`, which is missing,
    `~#2`, which both have, and `~#3`.
    """
    paths, depths = rows["path"].unique(), elements["element"].str.count_matches("/")
    arrays = elements["element"].str.replace("/[^/]*$", "/").unique()
    in_an_array = paths.filter(paths.cast(pl.String).str.contains_any(arrays.to_list()))
    row = rows["path"].is_in(in_an_array.implode()).arg_true()
    places = rows[owner, "path"][row].cast({"path": pl.String})
    # The deepest come first, while the names above them are still the real ones.
    for depth in depths.unique().sort(descending=True):
        renamed = _renamed(places, elements.filter(depths == depth), depth, owner)
        places = places.with_columns(path=renamed)
    return _replaced(rows, rows["path"].cast(pl.String).clone().scatter(row, places["path"]))


def _renamed(places: pl.DataFrame, hidden: pl.DataFrame, depth: int, owner: str) -> pl.Series:
    """Numbers the hidden elements of one depth, after any of their array that have no name."""
    head, element, in_array = f"^((?:/[^/]*){{{depth}}})", pl.col("element"), [owner, "array"]
    array = element.str.replace("/[^/]*$", "")
    found = places.with_columns(element=pl.col("path").str.extract(head))
    taken = (
        found.select(owner, array=array, taken=element.str.extract(_NUMBERED).cast(pl.Int64))
        .drop_nulls()
        .group_by(in_array)
        .max()
    )
    number = pl.col("taken").fill_null(0) + element.cum_count().over(in_array)
    shown = (
        hidden.with_columns(array=array)
        .join(taken, in_array, "left", maintain_order="left")
        .select(owner, "element", shown=pl.format("{}/~#{}", "array", number))
    )
    found = found.join(shown, [owner, "element"], "left", maintain_order="left")
    below = pl.col("path").str.replace(head, "")
    return found.select(pl.coalesce(pl.col("shown") + below, "path")).to_series()


def _replaced(rows: pl.DataFrame, column: pl.Series) -> pl.DataFrame:
    """An enum stays one, of just its new words: the old ones would be written with the file."""
    if rows[column.name].dtype == pl.Enum:
        column = column.cast(pl.Enum(column.unique(maintain_order=True).drop_nulls()))
    return rows.with_columns(column)
