"""Finds the deviations that vanish with no proof of repair. Drift ends only on proof.

A sensor at 95 degrees that stops reporting is one. So is any deviation of a device that has dropped
the label by which its rules or its target were chosen.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import date
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import msgspec
import polars as pl

from pipeline.history.devices import days_since
from pipeline.history.frames import category
from pipeline.history.snapshot import Run
from pipeline.history.tables import MAX_DAYS_MISSED
from pipeline.report.format import Manifest, StoredRules, StoredWaiver, pin_checksum
from pipeline.report.tables import EXPECTATIONS_MET, MASK
from pipeline.syntax.patterns import PatternSet, specificity

_Labels = tuple[tuple[str, str], ...]
_When = Mapping[str, Sequence[str]]

_EXPECTED = pl.col("previous_expected")
_BROKE_AN_EXPECTATION = (_EXPECTED != "absent") & ~(
    # A bound that only the target gives goes with the target's own leaf.
    _EXPECTED.cast(pl.String).str.contains(r"^(version )?[<>]= target( and <= target| \(\w+\))?$")
)
_NO_LONGER_DEVIATES = (
    pl.col("previous_deviates")
    & pl.col("deviates").ne_missing(True)
    & pl.col("waiver").is_null()
    & pl.col("accepted").is_null()
)
_NO_ROWS = pl.DataFrame(
    schema={
        "device": pl.UInt32,
        **dict.fromkeys(("path", "outcome", "covered_by"), pl.Categorical),
        "last_deviated": pl.Date,
        "label_names": pl.List(pl.String),
    }
)


class _Waiver(NamedTuple):
    terms: StoredWaiver
    when: _When
    """The `when` of the override that holds the waiver."""
    pins: list[str] | None


class ManifestRules:
    """Looks up a date's rules in its manifest, for values that are not reported and have no row."""

    def __init__(self, run: Run, manifest: Manifest, earlier_arrays: Sequence[str] | None) -> None:
        self.run_date, self._manifest = run.run_date, manifest
        self._earlier_arrays = earlier_arrays
        self.shows_reported_values = (
            not manifest.only_deviations or EXPECTATIONS_MET.name in run.tables
        )
        # A whole fleet may lose one value, under thousands of waivers and overrides.
        self._patterns = cache(PatternSet)
        self.still_judges = cache(self._still_judges)
        self._reasons_for_any_id = cache(partial(self._reasons_by_pin, None))

    @cached_property
    def arrays(self) -> list[str]:
        """The entries of `arrays`, each as JSON."""
        entries = (entry for rules in self._layers for entry in rules.arrays)
        return sorted({msgspec.json.encode(entry).decode() for entry in entries})

    @cached_property
    def selector_labels(self) -> list[str]:
        """The names of the labels by which overrides and layers are chosen."""
        of_overrides = (name for rules in self._layers for name in rules.when)
        return [*of_overrides, *self._manifest.layer_labels()]

    @cached_property
    def waiver_reasons(self) -> list[str]:
        return list({waiver.reason for waivers in self._waivers.values() for waiver, *_ in waivers})

    def _still_judges(self, labels: _Labels, path: str, expectation: str | None) -> bool:
        """Whether a value at the path would get a row: under an `expectation`, if it broke one."""
        layers = [rules for rules in self._layers if _may_match(rules.when, labels)]
        fields = tuple(entry.field for rules in layers for entry in rules.expect)
        ignores = tuple(pattern for rules in layers for pattern in rules.ignore_fields)
        found = set(self._patterns(fields).covering(path))
        # A pattern may match in ways that the path alone does not show, as with folded names.
        found.update(field for field in fields if field == expectation)
        if (expectation and not found) or self._renamed_arrays.matching_above(path):
            return False
        literal_segments = max((specificity(pattern)[0] for pattern in found), default=0)
        return all(
            ignore.endswith("/*") and specificity(ignore)[0] < literal_segments
            for ignore in self._patterns(ignores).matching(path)
        )

    def find_waiver(
        self, doc_id: str, labels: _Labels, path: str, pins: Iterable[str]
    ) -> str | None:
        """Returns the reason of a waiver for any value at the path, or with one of these pins."""
        for reasons in (
            self._reasons_by_pin(doc_id, labels, path),
            self._reasons_for_any_id(labels, path),
        ):
            for pin in (pin for pin in (None, *pins) if pin in reasons):
                return reasons[pin]
        return None

    def relevant_labels(self, labels: Mapping[str, str]) -> _Labels:
        """Returns just the labels that an override, a layer or a waiver names."""
        return tuple(label for label in labels.items() if label[0] in self._named_labels)

    def _reasons_by_pin(
        self, doc_id: str | None, labels: _Labels, path: str
    ) -> dict[str | None, str]:
        """Returns the waivers' reasons by pin. The key None is for a waiver of any value."""
        reasons: dict[str | None, str] = {}
        for waiver, when, pins in self._waivers.get(doc_id, ()):
            if _matches(when, labels) and _matches(waiver.when or {}, labels):
                if pins is not None:
                    reasons |= dict.fromkeys(pins, waiver.reason)
                elif not waiver.fields or self._patterns(waiver.fields).matching(path):
                    reasons[None] = waiver.reason
        return reasons

    @cached_property
    def _named_labels(self) -> set[str]:
        whens = (waiver.when or () for rules in self._layers for waiver in rules.waivers)
        return set(self.selector_labels).union(*whens)

    @cached_property
    def _layers(self) -> list[StoredRules]:
        return self._manifest.rules_and_overrides()

    @cached_property
    def _renamed_arrays(self) -> PatternSet:
        """The arrays whose elements have other names than on the date before."""
        before = self.arrays if self._earlier_arrays is None else self._earlier_arrays
        changed = set(before) ^ set(self.arrays)
        return PatternSet((json.loads(entry)["field"] for entry in changed), subtrees=False)

    @cached_property
    def _waivers(self) -> dict[str | None, list[_Waiver]]:
        """The waivers in force, by id. The key None is for those that name no id."""
        pins, by_id = self._manifest.pins_by_origin(), defaultdict[str | None, list[_Waiver]](list)
        for origin, waiver, when in self._manifest.waivers():
            if (waiver.start or date.min) <= self.run_date <= (waiver.until or date.max):
                # A waiver with no end is pinned, even if its manifest is too old to say to what.
                entry = _Waiver(waiver, when, pins.get(origin, None if waiver.until else []))
                for doc_id in waiver.ids or (None,):
                    by_id[doc_id].append(entry)
        return by_id


def _matches(when: _When, labels: _Labels) -> bool:
    found = dict(labels)
    return all(found.get(name) in values for name, values in when.items())


def _may_match(when: _When, labels: _Labels) -> bool:
    """Like `_matches`, but a label that is masked or empty matches any value."""
    unknown = {name for name, value in labels if value in (MASK, "")}
    known = {name: values for name, values in when.items() if name not in unknown}
    return _matches(known, labels)


def find_unproven(
    joined: pl.DataFrame,
    devices: pl.DataFrame,
    met: pl.DataFrame,
    proves_repair: pl.Expr,
    rules: ManifestRules,
) -> pl.DataFrame:
    """Returns each `device` and `path` that no longer deviates, though nothing shows a repair.

    Its `outcome` is `open`, with `last_deviated` and `label_names`; or `excused`, perhaps by the
    waiver `covered_by`; or after 30 days `silence`.
    """
    may_lack_proof = _EXPECTED.is_not_null() | pl.col("previous_last_deviated").is_not_null()
    if rules.selector_labels:
        may_lack_proof |= ~pl.col("has_same_rules")
    rows = joined.filter(_NO_LONGER_DEVIATES, may_lack_proof)
    if rows.is_empty():
        return _NO_ROWS
    rows = rows.hstack(
        devices["doc_id", "labels", "known_labels", "previous_seen_labels"][rows["device"]]
    )
    rows = rows.join(met.with_columns(is_met=True), ["device", "path"], "left")

    label_names = pl.coalesce("previous_label_names", _label_names("previous_seen_labels"))
    lost = label_names.list.set_difference(_label_names("labels"))
    has_lost_a_label = lost.list.eval(pl.element().is_in(rules.selector_labels)).list.any()
    has_no_value = pl.col("observed_type").is_null() & pl.col("is_met").is_null()
    has_no_value |= pl.col("elements").fill_null(0) < pl.col("previous_elements").fill_null(0)
    is_unreported = _BROKE_AN_EXPECTATION & has_no_value & rules.shows_reported_values
    rows = rows.with_columns(
        label_names=label_names,
        last_deviated=pl.coalesce("previous_last_deviated", "seen_before"),
        is_unreported=is_unreported.fill_null(False),
    ).filter(pl.col("is_unreported") | (has_lost_a_label & ~proves_repair))

    columns = ["doc_id", "known_labels", "path", "is_unreported", "has_same_rules"]
    columns += (
        f"previous_{name}" for name in ("expected", "rule", "observed_type", "observed_value")
    )
    answers = [_look_up_rules(rules, row) for row in rows.select(columns).iter_rows(named=True)]
    schema = {"is_dropped": pl.Boolean, "covered_by": pl.Categorical}
    rows = rows.hstack(pl.DataFrame(answers, schema, orient="row"))
    outcome = (
        pl.when(pl.col("is_dropped") | pl.col("covered_by").is_not_null())
        .then(category("excused"))
        .when(days_since("last_deviated", rules.run_date) > MAX_DAYS_MISSED)
        .then(category("silence"))
        .otherwise(category("open"))
    )
    return rows.with_columns(outcome=outcome).select(_NO_ROWS.columns)


def _label_names(labels: str) -> pl.Expr:
    """Returns the names of the labels that are not empty."""
    entry = pl.element().struct
    return pl.col(labels).map.entries().list.eval(entry["key"].filter(entry["value"] != ""))


def _look_up_rules(rules: ManifestRules, row: dict[str, Any]) -> tuple[bool, str | None]:
    """Returns whether the rules no longer judge the value, and the waiver that covers it."""
    labels, path = rules.relevant_labels(row["known_labels"]), row["path"]
    expectation = row["previous_expected"] and (row["previous_rule"] or path)
    is_dropped = not (row["has_same_rules"] or rules.still_judges(labels, path, expectation))
    pins = [pin_checksum(path, row["previous_observed_type"], row["previous_observed_value"])]
    pins += [pin_checksum(path, None, None)] if row["is_unreported"] else []
    return is_dropped, rules.find_waiver(row["doc_id"], labels, path, pins)
