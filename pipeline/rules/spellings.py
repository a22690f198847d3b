r"""The options that let one value have several spellings: `rewrites`, `compare_as`, `defaults`.

>>> spelling = Spelling(
...     (Rewrite(field="/*", match=r"^(\d+) min$", to="$1m"),),
...     CompareAs.model_validate({"field": "/*", "as": "duration"}),
... )
>>> spelling.names(["2 min", "PT2M", "Never"], ["string"] * 3, fold_case=True)
['120', '120', 'never']
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, Self

import polars as pl
from pydantic import AfterValidator, Field, model_serializer, model_validator

from pipeline.rules.meanings import VALUE_KINDS, ValueKind
from pipeline.rules.values import AnyScalar, Pattern, Strict
from pipeline.secrets.defaults import NAME_MEMBERS, VALUE_MEMBERS, is_secret_name
from pipeline.syntax import regexes
from pipeline.syntax.values import element_name

if TYPE_CHECKING:
    _KindName = str
else:
    _KindName = Literal[tuple(VALUE_KINDS)]

_MAX_CACHED_NAMES = 1 << 12


class CompareAs(Strict):
    """Values that are compared by what they mean."""

    field: Pattern
    kind: _KindName = Field(alias="as", description="What the values are.")


class Rewrite(Strict):
    """Replaces the first match in the strings or keys of both sides, before they are compared."""

    field: Pattern
    match: Annotated[str, Field(max_length=4000), AfterValidator(regexes.validate_regex)]
    to: str = Field(max_length=400, description="$1 or ${name} is a group, and $$ a dollar sign.")
    of_keys: bool = Field(
        default=False, alias="keys", description="Rewrite the keys at and below field, not values."
    )

    @model_validator(mode="after")
    def _groups_exist(self) -> Self:
        """Refuses a reference to a missing group, which Rust's regex would replace by nothing."""
        if re.search(r"\\[1-9]", self.to):
            raise ValueError(r"in to, write $1 for a group, and not \1")
        regex = f"({regexes.wrap_in_group(self.match)})"
        groups = pl.Series([""]).str.extract_groups(regex).struct.fields
        known = {*(name for name in groups if not name.isdigit()), *map(str, range(len(groups)))}
        if not known.issuperset(
            filter(None, map("".join, regexes.GROUP_REFERENCE.findall(self.to)))
        ):
            raise ValueError("to refers to a group that match lacks; for a dollar sign, write $$")
        return self

    def rewrite_strings(self, texts: pl.Series) -> pl.Series:
        return regexes.replace_first(texts, self.match, self.to)

    def rewrite_key(self, key: str) -> str:
        """Rewrites a key, unless the new key would expose a value that is secret by default."""
        new = regexes.replace_first_in_text(key, self.match, self.to)
        return key if new == key or _would_expose_secret(key, new) else new


def _would_expose_secret(key: str, new: str) -> bool:
    return (is_secret_name(key) and not is_secret_name(new)) or any(
        key.lower() in role and new.lower() not in role for role in (NAME_MEMBERS, VALUE_MEMBERS)
    )


class RewrittenKeys(dict[str, str]):
    """Maps each key to its rewritten form, which is computed on the first lookup.

    >>> keys = RewrittenKeys((Rewrite(field="/*", match="^[a-z-]+:", to="", keys=True),))
    >>> keys["openconfig-vlan:vlan"], keys["mtu"], keys.unchanged
    ('vlan', 'mtu', {'mtu'})
    """

    def __init__(self, rewrites: tuple[Rewrite, ...]) -> None:
        self.changed_by = dict.fromkeys(rewrites, 0)
        """How many distinct keys each rewrite has changed."""
        self._rewrites = rewrites
        self.unchanged: set[str] = set()

    def __missing__(self, key: str) -> str:
        new = key
        for rewrite in self._rewrites:
            before, new = new, rewrite.rewrite_key(new)
            self.changed_by[rewrite] += new != before
        if new == key:
            self.unchanged.add(key)
        return self.setdefault(key, new)


class Default(Strict):
    """What a side means when it leaves a path out."""

    field: Pattern
    value: AnyScalar

    @model_serializer
    def _dump_with_null(self) -> dict[str, Any]:
        """Keeps a `value` of null, although rules are otherwise dumped without their nulls."""
        return {"field": self.field, "value": self.value}


class Spelling(NamedTuple):
    """How a path's values are normalised: its `rewrites` in order, and its best `compare_as`."""

    rewrites: tuple[Rewrite, ...] = ()
    compare_as: CompareAs | None = None

    @property
    def kind(self) -> ValueKind | None:
        return VALUE_KINDS[self.compare_as.kind] if self.compare_as else None

    def rewritten(self, texts: Sequence[str], types: Sequence[str]) -> Sequence[str]:
        if not self.rewrites:
            return texts
        column = pl.Series(texts, dtype=pl.String)
        for rewrite in self.rewrites:
            column = rewrite.rewrite_strings(column)
        both = zip(texts, column.to_list(), types, strict=True)
        return [new if type_ == "string" else old for old, new, type_ in both]

    def names(self, texts: Sequence[str], types: Sequence[str], *, fold_case: bool) -> list[str]:
        """Returns the name that each scalar gives an array's element."""
        kind, names = self.kind, []
        for text, type_ in zip(self.rewritten(texts, types), types, strict=True):
            if kind and (meaning := kind.meaning(type_, text)) is not None:
                names.append(element_name(meaning, "string", fold_case))
            else:
                names.append(element_name(text, type_, fold_case))
        return names


AS_WRITTEN = Spelling()


@lru_cache(_MAX_CACHED_NAMES)
def scalar_name(text: str, type_: str, spelling: Spelling, fold_case: bool) -> str:
    return spelling.names([text], [type_], fold_case=fold_case)[0]
