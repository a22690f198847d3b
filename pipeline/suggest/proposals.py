"""An entry of a draft, and a draft as the text of a rules file."""

import math
import re
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Self

from pipeline.base.escaping import yaml_scalar
from pipeline.base.figures import counted, spelled
from pipeline.suggest.groups import Flags, Group, Records

Members = Mapping[str, object]

NEEDS_TWO_DATES = "it takes two dates to tell this from a fault; suggest again after the next run"

_ORDER = (
    *("arrays", "json_strings", "ignore_fields", "tolerances", "expect", "compare_as"),
    *("numeric_strings", "case_insensitive_fields", "empty_equals_absent"),
    *("allow_unexpected", "forbid_unexpected"),
)
_ALIKE = 1 / 3
"""Two tolerances within this share of one another are as good as one."""
_LONGEST_COMMENT = 2000


@dataclass(frozen=True, eq=False)
class Proposal:
    option: str
    value: str
    """A pattern."""
    evidence: str
    members: Members = field(default_factory=dict)
    """Those beside `field`, if the option lists objects."""
    doubt: str | None = None
    """Why the owner has to decide. Such an entry is written as a comment."""
    removes: int = 0
    group: Group | None = None
    is_exact: bool = False
    regex: str | None = None
    """Stands in for `value`, where that would mean too much."""
    is_quoted: bool = False
    """Whether it needs `numeric_strings` beside it."""
    is_apart: Callable[[Records], Flags] | None = None
    """Finds the rows that it must not hide."""
    chance: float | None = None
    """If it allows any value: how likely one is to be the same on two dates by chance."""

    @classmethod
    def of(
        cls, group: Group, option: str, evidence: str, members: Members, doubt: str | None = None
    ) -> Self:
        return cls(option, group.pattern, evidence, members, doubt, group.deviations, group)

    @property
    def family(self) -> str:
        return self.group.family if self.group else self.value

    @property
    def pattern(self) -> str:
        return self.regex or self.value

    def is_like(self, other: Self) -> bool:
        kinds = [(entry.option, bool(entry.doubt), entry.members.keys()) for entry in (self, other)]
        return kinds[0] == kinds[1] and all(
            mine == another
            or (
                isinstance(mine, Decimal)
                and math.isclose(mine, float(str(another)), rel_tol=_ALIKE)
            )
            for mine, another in zip(self.members.values(), other.members.values(), strict=True)
        )


def first_that_holds(*doubts: tuple[object, str]) -> str | None:
    return next((reason for holds, reason in doubts if holds), None)


def as_regex(pattern: str) -> str:
    """Matches from the start of a path, with a star for one segment."""
    keys = (
        re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", key.replace("~2", "*"))
        if key != "*"
        else "[^/]*"
        for key in pattern.split("/")
    )
    return "^" + "/".join(keys)


def as_rules(entries: Sequence[Proposal]) -> dict[str, list[object]]:
    rules = defaultdict[str, list[object]](list)
    for entry in _with_companions(entries):
        rules[entry.option].append(
            {"field": entry.pattern, **entry.members} if entry.members else entry.pattern
        )
    return rules


def _with_companions(entries: Sequence[Proposal]) -> list[Proposal]:
    listed = {
        entry.pattern for entry in entries if entry.option == "numeric_strings" and not entry.doubt
    }
    evidence = "Its readings are in quotes, and only as numbers can they be near their target."
    quoted = (entry for entry in entries if entry.is_quoted and entry.pattern not in listed)
    return [
        *entries,
        *(
            replace(entry, option="numeric_strings", members={}, evidence=evidence, removes=0)
            for entry in quoted
        ),
    ]


def about(share: float) -> str:
    """A share in a sample, which is good for no more than whole percents."""
    return f"{math.floor(100 * share + 1e-9)}%" if share >= 0.01 else "under 1%"


def as_yaml(notes: Sequence[str], entries: Sequence[Proposal]) -> str:
    entries = _with_companions(entries)
    parts = [[line for note in notes for line in _comment(note, "")]]
    for option in _ORDER:
        if some := [entry for entry in entries if entry.option == option]:
            parts.append(list(_section(option, some)))
    if all(entry.doubt for entry in entries):
        parts.append(["# Remove the next line if you take an entry.", "{}"] if entries else ["{}"])
    return "\n\n".join("\n".join(part) for part in parts if part)


def _section(option: str, entries: list[Proposal]) -> Iterator[str]:
    yield f"# {option}:" if all(entry.doubt for entry in entries) else f"{option}:"
    for entry in sorted(entries, key=lambda one: (bool(one.doubt), -one.removes, one.value)):
        yield from _comment(_reasons(entry), "  ")
        members = (
            f"{k}: {yaml_scalar(v)}" for k, v in {"field": entry.pattern, **entry.members}.items()
        )
        item = f"{{{', '.join(members)}}}" if entry.members else yaml_scalar(entry.pattern)
        yield f"  # - {item}" if entry.doubt else f"  - {item}"


def _reasons(entry: Proposal) -> str:
    removes = f" Removes {'' if entry.is_exact else 'up to '}{counted(entry.removes, 'deviation')}."
    decide = f"Yours to decide, as {entry.doubt}. " if entry.doubt else ""
    return f"{decide}{entry.evidence}{removes if entry.removes else ''}"


def _comment(text: str, indent: str) -> list[str]:
    """Text from devices cannot end a comment, as its line breaks are spelled out."""
    lines = textwrap.wrap(
        spelled(text, _LONGEST_COMMENT), 94, break_long_words=False, break_on_hyphens=False
    )
    return [f"{indent}# {line}" for line in lines]
