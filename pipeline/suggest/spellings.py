"""Proposes the options under which one value, written in two ways, agrees with itself."""

from collections.abc import Iterator

import polars as pl

from pipeline.suggest.names import is_version_name
from pipeline.suggest.proposals import A_FEW, FEWEST_DEVICES, MOST, Proposal, about
from pipeline.suggest.survey import Group, Survey, devices_in

_ONLY_A_FEW = "only a few devices do so"


def spellings(group: Group, survey: Survey) -> Iterator[Proposal]:
    yield from _numeric_strings(group)
    cased = group.deviating.filter(spelling="case_insensitive_fields")
    if len(cased):
        share = group.share(cased)
        yield Proposal(
            "case_insensitive_fields",
            group.pattern,
            f"{about(share)} of the values differ from their target in case alone.",
            doubt=_unless_common(cased, share, A_FEW),
        )
    empty = group.deviating.filter(spelling="empty_equals_absent")
    if len(empty):
        share = len(devices_in(empty)) / survey.sampled
        yield Proposal(
            "empty_equals_absent",
            group.pattern,
            f"{about(share)} of the devices have nothing here, as their target has, but say"
            " so in another way.",
            doubt=_unless_common(empty, share, A_FEW),
        )


def _numeric_strings(group: Group) -> Iterator[Proposal]:
    """Two strings are weaker evidence than a string and a number: "2.1" is not version "2.10"."""
    quoted = group.deviating.filter(kind="quoted")
    mixed = quoted.filter(status="type_mismatch")
    if len(mixed):
        rows, least = mixed, A_FEW
    elif len(quoted) > 0.9 * len(group.deviating.filter(status="out_of_tolerance")):
        rows, least = quoted, MOST
    else:
        return
    is_close = pl.col("distance").abs() <= 0.5 * pl.col("target_number").abs()
    if len(mixed) or len(rows.filter(is_close)) > MOST * len(rows):
        share = group.share(rows)
        doubt = "it may be a version" if is_version_name(group.pattern) and not len(mixed) else None
        yield Proposal(
            "numeric_strings",
            group.pattern,
            f"{about(share)} of the values are numbers in quotes, and deviate.",
            doubt=doubt or _unless_common(rows, share, least),
        )


def _unless_common(rows: pl.DataFrame, share: float, least: float) -> str | None:
    return None if share >= least and len(devices_in(rows)) >= FEWEST_DEVICES else _ONLY_A_FEW
