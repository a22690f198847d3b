"""`min_version`: a version is no older than another, in the order of some scheme.

A fleet has few versions, so Python orders each distinct pair of them once. Each scheme gives a key
to sort by:

>>> sorted(["2.10", "2.4.0-rc.10", "v2.4+77", "2.4-rc.9", "2.4.0.1"], key=_semver_key)
['2.4-rc.9', '2.4.0-rc.10', 'v2.4+77', '2.4.0.1', '2.10']
>>> sorted(["5.15.0-rc1", "5.15.0-100", "5.15.0-91-generic"], key=_default_key)
['5.15.0-91-generic', '5.15.0-100', '5.15.0-rc1']
>>> sorted(["5.15.0-100", "1:1.0", "5.15.0-91", "5.15.0~rc1"], key=_debian_key)
['5.15.0~rc1', '5.15.0-91', '5.15.0-100', '1:1.0']
>>> sorted(["1.0.1", "1.0^git1", "1.0-2.el9", "1.0~rc1", "1.0a"], key=_rpm_key)
['1.0~rc1', '1.0-2.el9', '1.0^git1', '1.0a', '1.0.1']
"""

import re
from collections.abc import Callable, Collection
from decimal import Decimal
from functools import lru_cache
from typing import Annotated, Any, ClassVar, Literal, Self

import polars as pl
from pydantic import (
    BeforeValidator,
    Field,
    ValidationInfo,
    WithJsonSchema,
    field_validator,
    model_validator,
)

from pipeline.rules.checks.check import TARGET, Verdict
from pipeline.rules.conditions.condition import FROM_TARGET, Condition
from pipeline.rules.spellings import Spelling
from pipeline.rules.values import Entry, PatternList, Strict, as_written

_Scheme = Literal["semver", "debian", "rpm", "loose"]
_SortKey = tuple[Any, ...]

_IDENTIFIERS = r"[0-9A-Za-z-]+(?:\.[0-9A-Za-z-]+)*"
_WITH_SUFFIX = r"^v?[0-9]+(?:(?:\.[0-9]+)+(?:-(?:{suffix}))?(?:\+{build})?)?$"
"""A suffix needs a dot before it, or a date would be a version."""
_RUN = re.compile(r"[0-9]+(?:\.[0-9]+)*")
_KERNEL = r"(?:2\.6|[3-9]|[1-9][0-9])\.[0-9][^-]*-.+"
_FLAVOUR = r"-(?:[A-Za-z][^-]*|[3-6]86|[0-9]+kb?|2712)"
"""How `uname -r` ends: `-generic`, `-686` or `-64k`. A package ends in a revision, such as `-2`."""
_MACHINE = r"\.(?:x86_64|aarch64|ppc64le|s390x|i686)(?:\+\w+)?"
"""How `uname -r` ends on RHEL and its relatives, where it is also an RPM's version."""
_NOT_A_VERSION = (
    'expected a version in quotes, such as "2.4" or "2.4.0-rc.1", or target;'
    " for other forms, give scheme: debian, rpm or loose"
)


def _semver_key(version: str) -> _SortKey:
    release, _, prerelease = version.removeprefix("v").partition("+")[0].partition("-")
    identifiers = [
        (0, Decimal(part)) if part.isdigit() else (1, part) for part in prerelease.split(".")
    ]
    return _numbers(release), not prerelease, identifiers


def _default_key(version: str) -> _SortKey:
    """Sorts as SemVer, except that a suffix such as `91-generic` sorts by its numbers."""
    release, is_final, identifiers = _semver_key(version)
    suffix = version.partition("+")[0].partition("-")[2]
    return (
        release,
        is_final,
        (0, _number_runs(suffix)) if suffix[:1].isdigit() else (1, identifiers),
    )


def _loose_key(version: str) -> _SortKey:
    """Sorts by the first dotted number, or else the first number: `PX200 2.4` is 2.4."""
    runs = _RUN.findall(version)
    return _numbers(next((run for run in runs if "." in run), runs[0]))


def _number_runs(suffix: str) -> _SortKey:
    """Each run of dotted numbers is one item, so that `362.el9` is older than `362.8.1.el9`."""
    return tuple(tuple(map(Decimal, run.split("."))) for run in _RUN.findall(suffix))


def _numbers(release: str) -> _SortKey:
    numbers = list(map(Decimal, release.split(".")))
    while numbers and not numbers[-1]:
        numbers.pop()
    return tuple(numbers)


def _debian_key(version: str) -> _SortKey:
    """Sorts as dpkg: text and numbers alternate. In text, `~` < the end < letters < signs."""

    def weight(char: str) -> int:
        return -1 if char == "~" else ord(char) + (0 if char.isalpha() else 256)

    def order(part: str) -> _SortKey:
        turns = re.findall(r"(?!$)([^0-9]*)([0-9]*)", part) or [("", "")]
        found = (([*map(weight, text), 0], Decimal(number or 0)) for text, number in turns)
        return (*found, ([0], 0))

    epoch, upstream, revision = _split_version(version)
    return epoch, order(upstream), order(revision)


def _rpm_key(version: str) -> _SortKey:
    """Sorts as rpm: `~` < the end < `^` < letters < numbers. Other signs only separate."""

    def order(part: str) -> _SortKey:
        found = (
            (3, Decimal(word)) if word.isdigit() else ({"~": -1, "^": 1}.get(word, 2), word)
            for word in re.findall(r"[0-9]+|[A-Za-z]+|[~^]", part)
        )
        return (*found, (0,))

    epoch, upstream, release = _split_version(version)
    return epoch, order(upstream), order(release) if release else ()


def _split_version(version: str) -> tuple[Decimal, str, str]:
    """Splits `[EPOCH:]UPSTREAM[-REVISION]` at the last hyphen, as dpkg and rpm do."""
    epoch, rest = re.findall(r"^(?:([0-9]+):)?(.*)", version, re.DOTALL)[0]
    upstream, hyphen, revision = rest.rpartition("-")
    return (Decimal(epoch or 0), upstream, revision) if hyphen else (Decimal(epoch or 0), rest, "")


def _as_text(value: object) -> str:
    """Returns a version as written. A Python float is refused, as 2.10 has lost its zero."""
    if not isinstance(value, str | int | Decimal):
        raise ValueError(_NOT_A_VERSION)
    return as_written(value)


_Version = Annotated[str, BeforeValidator(_as_text), WithJsonSchema({"type": ["string", "number"]})]


class Members(Entry):
    scheme: _Scheme | None = Field(default=None, description="The order of versions.")
    min_version: _Version | None = Field(default=None, description="A version, or target.")

    @field_validator("min_version")
    @classmethod
    def _is_a_version(cls, text: str | None, info: ValidationInfo) -> str | None:
        scheme = info.data.get("scheme")
        if text not in (None, FROM_TARGET) and not _CLASS_OF_SCHEME[scheme].is_version(text):
            raise ValueError(f"no version under the scheme {scheme}" if scheme else _NOT_A_VERSION)
        return text

    @model_validator(mode="after")
    def _scheme_has_a_version(self) -> Self:
        if self.scheme and self.min_version is None:
            raise ValueError("scheme needs a min_version beside it")
        return self


def _target_matches(shape: str) -> pl.Expr:
    return (pl.col("target_type") == "string") & TARGET.str.contains(shape)


class Versions(Condition, frozen=True):
    members = Members
    set_by = ("min_version",)
    needs = "the target has no version there"
    types = ("string",)
    columns: ClassVar = {"oldest": pl.String}

    scheme: ClassVar[_Scheme | None] = None
    shape: ClassVar = _WITH_SUFFIX.format(
        suffix=rf"{_IDENTIFIERS}|[0-9][0-9A-Za-z_-]*(?:\.[0-9A-Za-z_-]+)*", build=_IDENTIFIERS
    )
    """What a string has to contain to be a version."""
    kernel_release: ClassVar[re.Pattern[str] | None] = None
    """The forms of `uname -r` that the scheme itself would put in the wrong order."""
    target_fits = _target_matches(shape)

    oldest: str

    @classmethod
    def of(
        cls, entry: Members, options: Strict, lists: Collection[PatternList], spelling: Spelling
    ) -> "Versions":
        return _CLASS_OF_SCHEME[entry.scheme](entry.field, entry.min_version or "")

    @classmethod
    def is_version(cls, text: str) -> bool:
        return bool(re.search(cls.shape.replace("$", r"\Z"), text))

    @property
    def description(self) -> str:
        scheme = "" if self.scheme in (None, "semver") else f" ({self.scheme})"
        return f"version >= {self.oldest}{scheme}"

    @property
    def uses_target(self) -> bool:
        return self.oldest == FROM_TARGET

    @staticmethod
    def doubt_warning(entry: Members) -> str | None:
        if entry.scheme:
            return None
        return (
            f"min_version at {entry.field} met strings that are no versions like 2.4.0-rc.1;"
            " give it a scheme: debian, rpm or loose"
        )

    @staticmethod
    def judge(rows: pl.LazyFrame) -> pl.LazyFrame:
        oldest = pl.col("oldest")
        rows = rows.with_columns(
            target_value=pl.when(oldest == FROM_TARGET).then(TARGET).otherwise(oldest)
        )
        return rows.with_columns(agrees=None, delta=None, allowed=None)

    def settle(self, target: str, observed: str) -> Verdict:
        if not self.is_version(observed):
            return Verdict(agrees=False)
        kernel = self.kernel_release
        key = _kernel_key if kernel and any(map(kernel.fullmatch, (target, observed))) else _key
        return Verdict(key(self.scheme, observed) >= key(self.scheme, target))

    def doubts(self, target: str, observed: str) -> bool:
        return not (self.scheme or self.is_version(observed))


class SemanticVersions(Versions, frozen=True):
    scheme = "semver"
    shape = _WITH_SUFFIX.format(suffix=_IDENTIFIERS, build=_IDENTIFIERS)
    target_fits = _target_matches(shape)


class DebianVersions(Versions, frozen=True):
    scheme: ClassVar[_Scheme] = "debian"
    shape = "^[0-9]"
    kernel_release = re.compile(f"{_KERNEL}(?:{_FLAVOUR}|{_MACHINE})")
    target_fits = _target_matches(shape)


class RpmVersions(DebianVersions, frozen=True):
    scheme = "rpm"
    kernel_release = re.compile(_KERNEL + _FLAVOUR)


class LooseVersions(Versions, frozen=True):
    scheme = "loose"
    shape = "[0-9]"
    target_fits = _target_matches(shape)


_SORT_KEYS: dict[_Scheme | None, Callable[[str], _SortKey]] = {
    None: _default_key,
    "semver": _semver_key,
    "debian": _debian_key,
    "rpm": _rpm_key,
    "loose": _loose_key,
}
_CLASS_OF_SCHEME = {
    kind.scheme: kind
    for kind in (Versions, SemanticVersions, DebianVersions, RpmVersions, LooseVersions)
}


@lru_cache(maxsize=1 << 12)
def _key(scheme: _Scheme | None, version: str) -> _SortKey:
    return _SORT_KEYS[scheme](version)


def _kernel_key(scheme: _Scheme | None, version: str) -> _SortKey:
    """Splits at the first hyphen. At the last, `5.15.0-91-generic` would beat every `5.15.0-N`."""
    upstream, _, suffix = version.partition("-")
    return _key(scheme, upstream), _number_runs(suffix)
