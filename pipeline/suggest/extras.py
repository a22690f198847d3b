"""Proposes `allow_unexpected` for what most devices report, and keeps the rest deviating."""

from collections.abc import Iterator, Sequence

import polars as pl

from pipeline.base.figures import counted
from pipeline.base.patterns import PatternSet
from pipeline.base.pointers import ancestors
from pipeline.suggest.demands import Demands
from pipeline.suggest.proposals import FEWEST_DEVICES, MOST, Proposal
from pipeline.suggest.survey import Survey

_MOST_FORBIDDEN = 40
_PATHS_SHOWN = 5


def extras(survey: Survey, demands: Demands, others: Sequence[Proposal]) -> Iterator[Proposal]:
    """`others` are the entries so far, some of which already deal with unexpected leaves."""
    if survey.manifest.rule_layers()[0].allow_unexpected:
        return
    taken = PatternSet(
        one.value
        for one in others
        if one.option in ("ignore_fields", "empty_equals_absent") and not one.doubt
    )
    rows = survey.rows.filter("deviates", status="unexpected_in_observed")
    rows = rows.filter(pl.col("spelling").is_null())
    common = rows.group_by("family").agg(pl.col("doc").n_unique()).sort("family")
    common = common.filter(pl.col("doc") > max(MOST * survey.sampled, FEWEST_DEVICES - 1))
    usual = [
        family
        for family in common["family"]
        if not (demands.guards(family) or demands.closed.matching(family) or taken.matching(family))
        and not _are_elements(family, survey)
    ]
    if not usual:
        return
    forbidden = _forbidden(usual, survey, demands, taken)
    shown = ", ".join(usual[:_PATHS_SHOWN]) + (" and more" if len(usual) > _PATHS_SHOWN else "")
    doubt = None
    if len(forbidden) > _MOST_FORBIDDEN or any(map(PatternSet(forbidden).matching, usual)):
        doubt, forbidden = "it would also hide members that only some devices report", {}
    yield Proposal(
        "allow_unexpected",
        "members",
        f"Most devices report {counted(len(usual), 'path')} that their target lacks: {shown}."
        " Hides these, and any other extra member that turns up and is not forbidden.",
        doubt=doubt,
        removes=sum(survey.families[family].unexpected for family in usual),
        is_estimate=any(map(survey.folds.lies_in_an_array, usual)),
    )
    for pattern, evidence in forbidden.items():
        yield Proposal("forbid_unexpected", pattern, evidence)


def _are_elements(family: str, survey: Survey) -> bool:
    """`members` excuses no extra element of an array that the target has."""
    counts, container = survey.families.get(family), family.rpartition("/")[0]
    if counts is None:
        return True
    is_in_targets = bool(counts.on_both_sides or counts.missing)
    is_empty_in_targets = container in survey.folds.arrays and container in survey.families
    return is_empty_in_targets or (is_in_targets and survey.folds.lies_in_an_array(family))


def _forbidden(
    usual: list[str], survey: Survey, demands: Demands, taken: PatternSet
) -> dict[str, str]:
    """Each pattern is as wide as it can be, so that tomorrow's like of a stray deviates too."""
    open_ = {container for family in usual for container in ancestors(family)}
    strays: dict[str, int] = {}
    found = survey.db.execute(
        "SELECT family, sum(unexpected) FROM families WHERE unexpected > 0 GROUP BY family"
        f" ORDER BY family LIMIT {len(survey.families) + 1}"
    )
    for family, count in found.fetchall():
        if family not in usual and not taken.matching(family):
            closed = [one for one in ancestors(family) if one not in open_]
            pattern = f"{closed[-1]}/*" if closed else family
            strays[pattern] = strays.get(pattern, 0) + count
    return {
        **dict.fromkeys(demands.critical, "It is critical, so nothing unexpected is excused here."),
        **{
            pattern: f"Keeps {counted(count, 'deviation')} that only some devices have."
            for pattern, count in strays.items()
        },
    }
