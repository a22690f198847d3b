"""Proposes `allow_unexpected` for what most devices report, and keeps all else deviating."""

from collections.abc import Iterator, Sequence

import polars as pl

from pipeline.base.figures import counted, some_of
from pipeline.base.patterns import PatternSet
from pipeline.base.pointers import ancestors
from pipeline.base.sql_text import sql_file
from pipeline.suggest.proposals import (
    A_FEW,
    FEWEST_DEVICES,
    LONGEST_PATTERN,
    MOST,
    NEEDS_TWO_DATES,
    Proposal,
    as_regex,
    first_that_holds,
)
from pipeline.suggest.survey import Survey

_MOST_FORBIDDEN = 40
"""Nobody would read a longer list."""
_SOME_HAVE_IT = "Some devices have extras here, which stay deviations."
_A_FEW_DIFFER = (
    "Most devices report this, a few with a rare value, and all of them keep deviating."
    " Give it a target, or remove this entry if any value will do."
)
_UNEXPECTED, _FAMILY = pl.col("unexpected"), pl.col("family")


def extras(survey: Survey, others: Sequence[Proposal]) -> Iterator[Proposal]:
    """`others` are the active entries so far, some of which quiet unexpected leaves already."""
    if survey.policies[0].allow_unexpected:
        return
    taken = PatternSet(
        entry.pattern for entry in others if entry.option in ("ignore_fields", "expect")
    )
    # `members` excuses no extra element of an array that the target has.
    is_in_targets = pl.col("is_element") & (pl.col("rows") > _UNEXPECTED).any().over("family")
    paths = survey.paths.filter(
        _UNEXPECTED > 0, ~_FAMILY.is_in(list(filter(taken.matching, survey.families)))
    )
    most = max(MOST * survey.fleet, FEWEST_DEVICES - 1)
    common = survey.paths.filter(most < _UNEXPECTED, ~is_in_targets)["pattern"]
    spared = (taken, survey.guards, survey.closed)
    wanted = [path for path in common if not any(patterns.matching(path) for patterns in spared)]
    found = survey.db.execute(sql_file("suggest/extras"), {"wanted": wanted, "a_few": A_FEW})
    if not (
        usual := {path: count for path, count, has_strays in found.fetchall() if not has_strays}
    ):
        return
    strays = paths.filter(~pl.col("pattern").is_in(list(usual)))
    forbidden = _forbidden(strays, list(usual), set(wanted), survey)
    closed = PatternSet(entry.pattern for entry in forbidden)
    drafted = (entry.pattern for entry in others if entry.option == "empty_equals_absent")
    empties = PatternSet([*drafted, *survey.listed("empty_equals_absent")])
    has_other_terms = survey.has_own_rules or any(
        "allow_unexpected" in policy.model_fields_set for policy in survey.policies[1:]
    )
    may_break = has_other_terms or any(
        map(closed.matching, filter(empties.matching, survey.families))
    )
    generated = strays.filter(~pl.col("is_element"), pl.col("pattern") != _FAMILY)
    doubt = first_that_holds(
        (len(forbidden) > _MOST_FORBIDDEN, "too many other members would have to be forbidden"),
        (any(map(closed.matching, usual)), "it would also hide what only some devices report"),
        (forbidden and may_break, "forbidding the rest could make new deviations"),
        (generated["unexpected"].sum() > most and not survey.has_two_dates, NEEDS_TWO_DATES),
    )
    evidence = (
        f"Most devices report {counted(len(usual), 'path')} that their target lacks:"
        f" {some_of(usual)}. Hides these, and any other extra member that is not forbidden."
    )
    yield Proposal("allow_unexpected", "members", evidence, {}, doubt, sum(usual.values()))
    yield from [] if doubt else forbidden


def _forbidden(
    strays: pl.DataFrame, usual: list[str], common: set[str], survey: Survey
) -> list[Proposal]:
    """Each pattern is as wide as it can be, so that tomorrow's like of a stray deviates too."""
    open_ = {container for path in usual for container in ancestors(path)}
    beside_usual = survey.paths.filter(pl.col("pattern").is_in(usual))["family"].implode()
    stray = pl.when(_FAMILY.is_in(beside_usual)).then("pattern").otherwise(_FAMILY)
    evidence = {}
    for path in strays.select(stray.unique().sort()).to_series():
        closed = [
            above for above in ancestors(path) if above not in open_ and not above.endswith("/*")
        ]
        if closed:
            evidence[f"{closed[-1]}/*"] = _SOME_HAVE_IT
        else:
            evidence[path] = _A_FEW_DIFFER if path in common else _SOME_HAVE_IT
    evidence |= dict.fromkeys(survey.listed("critical_fields"), "It is critical.")
    # A regular expression matches from the start, so the start of a long path will do.
    short = (
        pattern if len(pattern) <= LONGEST_PATTERN else as_regex(pattern[:100])
        for pattern in evidence
    )
    return [
        Proposal("forbid_unexpected", *both) for both in zip(short, evidence.values(), strict=True)
    ]
