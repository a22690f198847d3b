"""Masks the secrets in a table: rows that the engine has just judged, or those of a stored file.

>>> from pipeline.report.format import Secrets
>>> rows = pl.DataFrame({"doc_id": "a", "path": ["/psk", "/hub"], "observed_value": ["x", "y"]})
>>> context = MaskContext("doc_id", pl.Series([MaskLevel.STRINGS_AND_NUMBERS, MaskLevel.NOTHING]))
>>> mask(rows, Secrecy(Secrets()), context)["observed_value"].to_list()
['***', 'y']
"""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.report.tables import MASK, SIDES
from pipeline.secrets import defaults
from pipeline.secrets.secrecy import MAY_BE_JSON, MaskLevel, Secrecy

VALUE_COLUMNS = [f"{when}{side}_value" for when in ("", "previous_") for side in SIDES]
DERIVED_COLUMNS = ["delta", "allowed", "size"]
"""The columns that are computed from the values, and so would reveal them."""

_NAME_MEMBER = f"(?i)/(?:{defaults.NAME_MEMBER_REGEX})$"
_MAY_HAVE_VALUE_MEMBER = f"(?i)/(?:{defaults.VALUE_MEMBER_REGEX})"
_VALUE_MEMBER = re.compile(f"{_MAY_HAVE_VALUE_MEMBER}(?=/|$)")
_FLAG = "^--?[A-Za-z][A-Za-z0-9_.-]*$"
_UNNAMED_ELEMENT = "/~#([0-9]{1,18})$"
_TYPES = {"true": "boolean", "false": "boolean", "null": "null", "{}": "object", "[]": "array"}


class MaskContext(NamedTuple):
    """What masking needs to know that a single row does not show."""

    owner: str
    """The column that identifies a row's document."""
    hides: pl.Series
    """The `MaskLevel` of each row's path."""
    secret_values: pl.DataFrame | None = None
    """The owner and `path` of further secret rows, such as the value beside a secret name."""
    secret_elements: pl.DataFrame | None = None
    """The owner and path of each `element` whose name is secret, in document order."""


def mask(rows: pl.DataFrame, secrecy: Secrecy, context: MaskContext) -> pl.DataFrame:
    """Masks rows that have a `path`, and any other columns of `leaves` or of the history."""
    sides = {name: select_side(rows, name) for name in VALUE_COLUMNS if name in rows}
    is_secret = are_among(rows, context.secret_values)
    is_secret |= are_secret(sides.values(), context.hides, secrecy)
    if is_secret.any():
        row = is_secret.arg_true()
        hides_all = context.hides[row] == MaskLevel.ALL
        for name, values in sides.items():
            types = values["type"][row]
            is_other_scalar = hides_all & types.is_in(["boolean", "null"])
            hidden = row.filter(types.is_in(["string", "number"]) | is_other_scalar)
            rows = rows.with_columns(rows[name].clone().scatter(hidden, MASK))
        derived = (name for name in DERIVED_COLUMNS if name in rows)
        rows = rows.with_columns(pl.when(~is_secret).then(name) for name in derived)
    if "expected" in rows and rows["expected"].count():
        rows = _mask_conditions(rows, is_secret | (context.hides != MaskLevel.NOTHING))
    if context.secret_elements is not None and len(context.secret_elements):
        rows = _mask_element_names(rows, context.secret_elements, context.owner)
    return rows


def select_side(rows: pl.DataFrame, column: str) -> pl.DataFrame:
    """Returns one side's `path`, `value` and `type`. The type is guessed if it is not stored."""
    value = rows[column].alias("value")
    if (name := column.replace("_value", "_type")) in rows:
        return pl.DataFrame([rows["path"], value, rows[name].alias("type")])
    is_number = value.cast(pl.Float64, strict=False).is_not_null()
    other = pl.when(is_number).then(pl.lit("number")).when(value.is_not_null())
    type_ = pl.lit(value).replace_strict(_TYPES, default=other.then(pl.lit("string")))
    return pl.DataFrame([rows["path"], value]).with_columns(type=type_)


def are_secret(sides: Iterable[pl.DataFrame], hides: pl.Series, secrecy: Secrecy) -> pl.Series:
    """Returns which rows are secret, given each side's `path`, `type` and `value`."""
    is_secret, earlier = hides == MaskLevel.ALL, None
    for side in sides:
        is_string = side["type"].eq_missing("string")
        if hides.max():
            is_secret |= is_string & (hides >= MaskLevel.STRINGS)
            is_number = side["type"].eq_missing("number")
            is_secret |= is_number & (hides >= MaskLevel.STRINGS_AND_NUMBERS)
        # Most rows have the same text on both sides, so that text is searched only once.
        is_new = is_string if earlier is None else is_string & side["value"].ne_missing(earlier)
        strings, earlier = side["value"].filter(is_new), side["value"]
        if (found := strings.str.contains(defaults.SECRET_TEXT)).any():
            row = is_new.arg_true().filter(found)
            is_exempt = map_distinct(secrecy.is_exempt, side[["path"]][row])
            is_secret = is_secret.scatter(row.filter(~is_exempt), True)
        if secrecy.patterns and (found := strings.str.contains(MAY_BE_JSON)).any():
            row = is_new.arg_true().filter(found)
            in_json = map_distinct(secrecy.matches_in_json, side["path", "value"][row])
            is_secret = is_secret.scatter(row.filter(in_json), True)
    return is_secret


def are_among(rows: pl.DataFrame, wanted: pl.DataFrame | None) -> pl.Series:
    """Returns which rows are in `wanted`, which has `path` and some other columns of `rows`."""
    found = pl.Series([False]).new_from_index(0, len(rows))
    if wanted is None or wanted.is_empty():
        return found
    wanted = wanted.cast(rows[wanted.columns].schema, strict=False)
    candidates = rows[wanted.columns].with_row_index("row")
    candidates = candidates.filter(pl.col("path").is_in(wanted["path"].unique().implode()))
    return found.scatter(candidates.join(wanted, wanted.columns, "semi")["row"].sort(), True)


def find_variables(paths: pl.Series, secrecy: Secrecy) -> pl.DataFrame:
    """Finds variables among distinct paths. Pairs the path of each `name` with its value's `path`.

    >>> from pipeline.report.format import Secrets
    >>> paths = pl.Series(["/env/0/name", "/env/0/value", "/site/name", "/dial/value"])
    >>> find_variables(paths, Secrecy(Secrets())).rows()
    [('/env/0/name', '/env/0/value')]
    """
    names: dict[str, list[str]] = {}
    for name in paths.filter(paths.str.contains(_NAME_MEMBER)):
        names.setdefault(name.rpartition("/")[0], []).append(name)
    found = [
        (name, path)
        for path in (paths.filter(paths.str.contains(_MAY_HAVE_VALUE_MEMBER)) if names else ())
        for member in _VALUE_MEMBER.finditer(path)
        for name in names.get(path[: member.start()], ())
        if not secrecy.is_exempt(path)
    ]
    return pl.DataFrame(found, {"name": pl.String, "path": pl.String}, orient="row")


def find_secret_variables(names: pl.DataFrame, variables: pl.DataFrame, owner: str) -> pl.DataFrame:
    """Returns the owner and `path` of the values of variables that have a secret name.

    `names` has the owner, `path` and `value` of each name. `variables` is from `find_variables`.
    """
    texts = names["value"].unique()
    candidates = texts.filter(texts.str.contains(defaults.MAY_BE_SECRET_NAME))
    names = names.filter(pl.col("value").is_in(list(filter(defaults.is_secret_name, candidates))))
    names = names.select(owner, name=pl.col("path").cast(pl.String))
    return names.join(variables, "name").select(owner, "path")


def find_secret_flags(texts: pa.Array) -> list[str]:
    """Returns the flags that make the next argument secret, unless it too starts with a dash.

    >>> find_secret_flags(pa.array(["--db-password", "password", "--port", "-1"]))
    ['--db-password']
    """
    dashed = texts.filter(pc.starts_with(texts, "-"))
    flags = dashed.filter(pc.match_substring_regex(dashed, _FLAG)).unique().cast(pa.large_string())
    return [flag for flag in flags.to_pylist() if defaults.is_secret_name(flag.lstrip("-"))]


def map_distinct(predicate: Callable[..., bool], arguments: pl.DataFrame) -> pl.Series:
    """Evaluates a predicate for each row of arguments, calling it once per distinct row."""
    distinct = arguments.unique()
    answers = pl.Series("answer", [predicate(*row) for row in distinct.iter_rows()], pl.Boolean)
    answered = distinct.with_columns(answers)
    return arguments.join(answered, arguments.columns, "left", maintain_order="left")["answer"]


def _mask_conditions(rows: pl.DataFrame, is_secret: pl.Series) -> pl.DataFrame:
    """Masks `expected` where it could reveal a secret. `present` and `absent` cannot."""
    expected = rows["expected"]
    texts = expected.unique().drop_nulls().cast(pl.String)
    revealing = texts.filter(~texts.is_in(["present", "absent", MASK]))
    with_secret = revealing.filter(revealing.str.contains(defaults.SECRET_TEXT))
    hidden = (is_secret & expected.is_in(revealing.to_list())) | expected.is_in(list(with_secret))
    if not hidden.any():
        return rows
    return _replace_column(rows, expected.cast(pl.String).clone().scatter(hidden.arg_true(), MASK))


def _mask_element_names(rows: pl.DataFrame, elements: pl.DataFrame, owner: str) -> pl.DataFrame:
    """Replaces the secret names of elements by numbers.

    Elements were paired by their real names, so `["a", "b"]` against `["b", "c"]` gives `~#1`,
    which is missing, `~#2`, which both sides have, and `~#3`.
    """
    distinct, depths = rows["path"].unique(), elements["element"].str.count_matches("/")
    arrays = elements["element"].str.replace("/[^/]*$", "/").unique()
    in_an_array = distinct.filter(distinct.cast(pl.String).str.contains_any(arrays.to_list()))
    row = rows["path"].is_in(in_an_array.implode()).arg_true()
    paths = rows[owner, "path"][row].cast({"path": pl.String})
    # The deepest come first, while the names above them are still the real ones.
    for depth in depths.unique().sort(descending=True):
        renamed = _number_elements(paths, elements.filter(depths == depth), depth, owner)
        paths = paths.with_columns(path=renamed)
    return _replace_column(rows, rows["path"].cast(pl.String).clone().scatter(row, paths["path"]))


def _number_elements(
    paths: pl.DataFrame, hidden: pl.DataFrame, depth: int, owner: str
) -> pl.Series:
    """Numbers the hidden elements at one depth, after the unnamed elements of their array."""
    head, element, in_array = f"^((?:/[^/]*){{{depth}}})", pl.col("element"), [owner, "array"]
    array = element.str.replace("/[^/]*$", "")
    found = paths.with_columns(element=pl.col("path").str.extract(head))
    taken = (
        found.select(owner, array=array, taken=element.str.extract(_UNNAMED_ELEMENT).cast(pl.Int64))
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


def _replace_column(rows: pl.DataFrame, column: pl.Series) -> pl.DataFrame:
    """Replaces a column. An enum gets new categories, or the old ones would reach the file."""
    if rows[column.name].dtype == pl.Enum:
        column = column.cast(pl.Enum(column.unique(maintain_order=True).drop_nulls()))
    return rows.with_columns(column)
