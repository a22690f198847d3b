"""Proposes `allow_unexpected` for the extras that nearly all devices report, one by one."""

from collections.abc import Iterator, Sequence

import polars as pl

from pipeline.base.patterns import PatternSet
from pipeline.base.pointers import ancestors
from pipeline.base.sql_text import sql_file
from pipeline.suggest.groups import A_FEW, FEWEST_DEVICES
from pipeline.suggest.proposals import Proposal, about, first_that_holds
from pipeline.suggest.survey import Survey

_USUAL_PERCENT = 95
_UNEXPECTED, _FAMILY, _EXTRA = pl.col("unexpected"), pl.col("family"), pl.col("extra")


def extras(survey: Survey, others: Sequence[Proposal]) -> Iterator[Proposal]:
    """`others` are the entries so far, some of which quiet unexpected leaves already."""
    active = [entry for entry in others if not entry.doubt]
    taken = PatternSet(
        entry.pattern for entry in active if entry.option in ("ignore_fields", "expect")
    )
    renamed = {entry.value for entry in active if entry.option == "arrays"}

    def is_spared(path: str) -> bool:
        return bool(taken.matching(path) or survey.is_guarded(path) or survey.closed.covering(path))

    paths = _unexpected_paths(survey)
    fewest = max(-(-_USUAL_PERCENT * survey.fleet // 100), FEWEST_DEVICES)
    wanted = paths.filter(_UNEXPECTED.sum().over("extra") >= fewest)
    spared = list(filter(is_spared, wanted["path"]))
    wanted = wanted.filter(~pl.col("path").is_in(spared).any().over("extra"))
    survey.db.register("extras", wanted["path", "extra"].to_arrow())
    found = survey.db.execute(sql_file("suggest/extras"), {"fewest": fewest, "a_few": A_FEW})
    facts = {row["extra"]: row for row in wanted.unique("extra").iter_rows(named=True)}
    containers = {above for pattern in paths["pattern"] for above in ancestors(pattern)}
    containers.update(above for family in paths["family"].unique() for above in ancestors(family))
    for extra, devices, deviations, has_strays in found.fetchall():
        is_member, family = facts[extra]["is_member"], facts[extra]["family"]
        if not (is_member or renamed.isdisjoint(ancestors(family))):
            continue
        has_a_star = "*" in extra.split("/")
        doubt = first_that_holds(
            (has_strays, "a few devices have a rare value here"),
            (facts[extra]["is_in_targets"], "it is an extra element of the target's array"),
            (extra in containers, "some devices have more below it"),
            (has_a_star and not is_member, "its pattern would also hide a further element"),
        )
        evidence = (
            f"{about(devices / survey.fleet)} of the devices report this, and their target lacks"
            " it. Hides any value at or below it."
        )
        yield Proposal("allow_unexpected", extra, evidence, {}, doubt, deviations)


def _unexpected_paths(survey: Survey) -> pl.DataFrame:
    """Gives each the pattern of its `extra`, which is mostly its own.

    If the targets have sensors, and none has an `rssi`, that is one extra: `/sensors/*/rssi`.
    Where they have no sensors, a star would also hide a further sensor.
    """
    element = _FAMILY.str.extract(r"(?s)^(.*/\*)/")
    is_in_targets = (pl.col("rows") > _UNEXPECTED).any()
    is_member = element.is_not_null() & is_in_targets.over(element) & ~is_in_targets.over("family")
    return survey.paths.with_columns(
        is_member=is_member,
        is_in_targets=pl.col("is_element") & is_in_targets.over("family"),
        extra=pl.when(is_member).then(_FAMILY).otherwise("pattern"),
    ).filter(_UNEXPECTED > 0)


def closing_opened_strings(survey: Survey, entries: Sequence[Proposal]) -> Iterator[Proposal]:
    """Rules that allow any extra member would allow those in a string that the draft opens."""
    if any(policy.scalars().get("allow_unexpected") for policy in survey.policies):
        evidence = "An extra member in this string is a deviation, as it was before it was opened."
        opened = (entry.value for entry in entries if entry.option == "json_strings")
        yield from (Proposal("forbid_unexpected", f"{family}/*", evidence) for family in opened)
