"""Finds the arrays whose order is noise. Arrays within them are seen as they would be paired."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import polars as pl

from pipeline.base import pointers
from pipeline.base.figures import counted
from pipeline.base.vocabulary import SIDES
from pipeline.suggest.demands import Demands
from pipeline.suggest.pairing import (
    FEWEST_REORDERED,
    USUAL_KEYS,
    Children,
    Leaves,
    Opened,
    Trial,
    best_key,
)
from pipeline.suggest.proposals import A_FEW, MOST, Proposal, about
from pipeline.suggest.survey import Survey, devices_in

_ROWS, _DEVICES = 25_000, 300
"""The search takes the sample's first devices: as many as have these rows, and no fewer."""


class _Pair(NamedTuple):
    doc: int
    target: Leaves
    observed: Leaves


def namings(survey: Survey, demands: Demands) -> Iterator[Proposal]:
    rows = survey.rows.filter(pl.col("path").str.contains("/[0-9]+(/|$)"))
    devices = max(rows["doc"][_ROWS], _DEVICES) if len(rows) > _ROWS else survey.sampled
    rows = rows.filter(pl.col("doc") <= devices)
    return _Search(survey, demands, rows, min(devices, survey.sampled)).within("", _pairs(rows))


def _pairs(rows: pl.DataFrame) -> list[_Pair]:
    values = (
        pl.when(pl.col(f"{side}_type") == "number")
        .then(pl.col(f"{side}_number").cast(pl.String))
        .otherwise(f"{side}_value")
        .alias(side)
        for side in SIDES
    )
    by_device = rows.select("doc", "path", *values).group_by("doc", maintain_order=True).all()
    return [
        _Pair(doc, *(_leaves(paths, side) for side in sides))
        for doc, paths, *sides in by_device.iter_rows()
    ]


def _leaves(paths: list[str], values: list[str | None]) -> Leaves:
    return {path: value for path, value in zip(paths, values, strict=True) if value is not None}


@dataclass(frozen=True)
class _Search:
    survey: Survey
    demands: Demands
    rows: pl.DataFrame
    devices: int

    def within(self, family: str, pairs: Sequence[_Pair]) -> Iterator[Proposal]:
        """Takes the containers at one family of paths."""
        opened = [Opened(doc, _children(one), _children(other)) for doc, one, other in pairs]
        survey = self.survey
        is_by_position = family in survey.folds.arrays and not survey.named.matching(family)
        if is_by_position and (trial := best_key(opened, only_deviations=survey.only_deviations)):
            yield (entry := self._entry(family, trial))
            opened = opened if entry.doubt else trial.named
        below: defaultdict[str, list[_Pair]] = defaultdict(list)
        for doc, target, observed in opened:
            for key in target.keys() & observed.keys():
                if "" not in target[key] and target[key] != observed[key]:
                    below[survey.folds.step(family, key)].append(
                        _Pair(doc, target[key], observed[key])
                    )
        for child, of_child in sorted(below.items()):
            if len(of_child) >= FEWEST_REORDERED:
                yield from self.within(child, of_child)

    def _entry(self, family: str, trial: Trial) -> Proposal:
        members = [pointers.parse(path)[0] for path in trial.key if path]
        among = self._devices_with(family)
        evidence = (
            f"On {about(len(trial.devices) / len(among))} of the devices the elements stand in"
            f" other places than the target's, and their {' and '.join(members) or 'value'} tells"
            " them apart. Hides any change of order."
        )
        scale = self.survey.fleet / self.devices
        if (adds := round(trial.more_rows * scale)) > 0:
            evidence += f" Adds about {counted(adds, 'deviation')}, in elements with no partner."
        key = members[0] if len(members) == 1 else members
        return Proposal(
            "arrays",
            family,
            evidence,
            {"key": key} if members else {"unordered": True},
            self.demands.doubt_about_naming(family) or self._doubt(trial, among),
            removes=round(trial.gain * scale),
            is_estimate=True,
        )

    def _devices_with(self, family: str) -> list[int]:
        if self.survey.only_deviations:
            return [*range(1, self.devices + 1)]
        rows = self.rows.filter(pl.col("family").str.starts_with(f"{family}/"))
        has_both = pl.all_horizontal(
            pl.col(f"{side}_type").count().over("doc") > 0 for side in SIDES
        )
        return devices_in(rows.filter(has_both))

    def _doubt(self, trial: Trial, among: list[int]) -> str | None:
        """Order is noise if it is all over the fleet. One wrong order on a minority is a fault."""
        is_borne_out = trial.gain > trial.moved * len(trial.key) or trial.key[0] in (
            "",
            *USUAL_KEYS,
        )
        if self.survey.only_deviations and (trial.numbered or not is_borne_out):
            return "the report lacks the leaves that would bear this key out"
        share = len(trial.devices) / len(among)
        is_varied = max(trial.orders.values()) < MOST * trial.orders.total()
        if share > (MOST if is_varied else 2 / 3):
            return None
        if label := self.survey.labels.confining(trial.devices, among):
            return f"only some devices differ, such as those with {label}"
        least = A_FEW if is_varied else MOST - A_FEW
        return None if share >= least else "only a minority differs"


def _children(leaves: Leaves) -> Children:
    """Opens a container.

    >>> _children({"/0/id": "a", "/0/c": "4", "/1": "x"})
    {'0': {'/id': 'a', '/c': '4'}, '1': {'': 'x'}}
    """
    children: Children = {}
    for path, value in leaves.items():
        if path:
            key, slash, rest = path[1:].partition("/")
            children.setdefault(key, {})[slash + rest] = value
    return children
