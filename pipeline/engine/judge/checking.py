"""Runs each kind of check over the rows that it takes, and settles the close calls exactly.

Nothing here knows any one kind. The kinds are in `pipeline/rules/checks/` and `conditions/`.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from typing import cast

import numpy as np
import polars as pl

from pipeline.engine.frames import (
    STATUS,
    TYPE,
    collect,
    count_by_rule,
    flag_by_rule,
    overwrite_rows,
    to_categories,
)
from pipeline.engine.judge.respelling import respell, respell_side
from pipeline.engine.judge.rows import STATUS_BY_TYPES
from pipeline.report.tables import SIDES, Status
from pipeline.rules.checks import CHECKS
from pipeline.rules.checks.check import OBSERVED, TARGET, Check, Verdict
from pipeline.rules.conditions.condition import Condition
from pipeline.rules.effects import (
    Effect,
    OptionEntry,
    Outcome,
    ToleranceEntry,
    TypesMet,
    chosen_and_applied,
)
from pipeline.rules.ruleset import Rule
from pipeline.rules.values import as_leaf
from pipeline.support.errors import RecordError

_Checks = Sequence[Check | None]
"""The check of one kind for each `rule_id`, or None where that kind does not apply."""

_VERDICT = pl.Schema({"agrees": pl.Boolean, "delta": pl.Float64, "allowed": pl.Float64})
_STATUS_CODE, _ARE_UNEQUAL = pl.col("status").to_physical(), TARGET.ne_missing(OBSERVED)
_CHECK_INPUTS = ["rule_id", "target_value", "observed_value"]


@dataclass(frozen=True)
class CheckedRows:
    frame: pl.DataFrame
    """The rows with their final `status`, and with `delta`, `allowed` and `rule`."""
    errors: dict[int, RecordError]
    """The pairs with a value that a check refused."""
    effects: list[Effect]


def check_values(rows: pl.DataFrame, rules: Sequence[Rule], run_date: date) -> CheckedRows:
    """Checks the values in the frame that `rows_to_judge` returns."""
    checked = _run_checks(rows, rules, run_date)
    return _try_defaults(checked, rules, run_date) if "takes_default" in rows else checked


def sides_agree(rows: pl.DataFrame, rules: Sequence[Rule]) -> pl.Series:
    """Whether the two sides of each row agree under its `rule_id`, which has no condition.

    A side may be absent, or a container with content, which agrees with any other of its type.
    """
    types = pl.col("target_type", "observed_type").cast(TYPE)
    rows = rows.select(types, TARGET, OBSERVED, "rule_id").with_row_index("pair")
    has_one_type = pl.col("target_type").eq_missing(pl.col("observed_type"))
    alike = rows.select(has_one_type & TARGET.eq_missing(OBSERVED)).to_series()
    if len(others := rows.filter(~alike).with_columns(status=STATUS_BY_TYPES)):
        checked = _run_checks(others, rules, date.min)
        alike.scatter(others["pair"], checked.frame["status"] == "in_tolerance")
    return alike


def _try_defaults(checked: CheckedRows, rules: Sequence[Rule], run_date: date) -> CheckedRows:
    """Checks rows again with a default for the absent side. Only those that then agree change."""
    frame, has_failed = checked.frame.drop("takes_default"), pl.col("status") != "in_tolerance"
    retried = checked.frame.with_row_index("row").filter("takes_default", has_failed)
    leaves = [as_leaf(rule.default.value) if rule.default else (None, None) for rule in rules]
    of_rule = pl.DataFrame(leaves, {"type": TYPE, "value": pl.String}, orient="row")
    defaults = of_rule[retried["rule_id"]]
    filled = (
        pl.coalesce(f"{side}_{default.name}", default) for side in SIDES for default in defaults
    )
    retried = retried.with_columns(filled).with_columns(status=STATUS_BY_TYPES)
    again = _run_checks(retried, rules, run_date)
    effects, fits = checked.effects + again.effects, again.frame["status"] != "type_mismatch"
    counts = count_by_rule(retried, rules), count_by_rule(retried, rules, fits.to_numpy())
    for rule, chosen, applied in zip(rules, *counts, strict=True):
        effects += chosen_and_applied(rule.default, chosen, applied) if rule.default else []
    agreeing = again.frame.filter(~has_failed).select("row", "status", "delta", "allowed", "rule")
    # Each frame has an enum of its own for `rule`.
    patterns = to_categories([*frame["rule"].unique(), *agreeing["rule"].unique()]).dtype
    frame, agreeing = (half.cast({"rule": patterns}) for half in (frame, agreeing))
    return CheckedRows(overwrite_rows(frame, [agreeing]), checked.errors | again.errors, effects)


def _run_checks(written: pl.DataFrame, rules: Sequence[Rule], run_date: date) -> CheckedRows:
    rows, effects = respell(written, rules)
    verdicts = _Verdicts(rows, rules)
    errors: dict[int, RecordError] = {}
    # Backwards, as each kind writes over the verdicts of those before it.
    for kind, checks in reversed(_checks_by_kind(rules).items()):
        if any(checks):
            judged = _run_kind(rows, kind, checks, run_date)
            verdicts.write(judged, checks)
            if judged["agrees"].has_nulls():
                close_calls = judged.filter(judged["agrees"].is_null())
                settled, refused, doubts = _settle_exactly(close_calls, checks)
                verdicts.write(settled, checks)
                errors |= {rows["pair"][row]: error for row, error in refused.items()}
                effects += doubts
            if not issubclass(kind, Condition):
                effects += _effects_of_tolerances(rows, judged, checks)
    return CheckedRows(verdicts.add_columns(written), errors, effects)


def meanings_of(leaves: pl.DataFrame, rules: Sequence[Rule]) -> pl.Series:
    """Returns a text that equal leaves share, from each leaf's `type`, `value` and `rule_id`.

    The text is null for a number that is beyond the range of a double.
    """
    leaves = leaves.select("rule_id", observed_type="type", observed_value="value")
    leaves = respell_side(leaves, "observed", rules)
    texts = leaves.select(pl.when(pl.col("observed_type") != "number").then(OBSERVED)).to_series()
    for kind, checks in reversed(_checks_by_kind(rules).items()):
        if any(checks):
            meanings = kind.meanings(kind.with_settings(leaves, checks, date.min))
            texts = meanings.zip_with(
                meanings.is_not_null() & pl.Series(flag_by_rule(checks, leaves)), texts
            )
    return texts


def _checks_by_kind(rules: Sequence[Rule]) -> dict[type[Check], list[Check | None]]:
    """Groups the checks in the order of `CHECKS`. Conditions come last, and share no rows."""
    kinds: dict[type[Check], list[Check | None]] = {kind: [None] * len(rules) for kind in CHECKS}
    for rule_id, rule in enumerate(rules):
        for check in rule.checks:
            if type(check) not in kinds:
                kinds[type(check)] = [None] * len(rules)
            kinds[type(check)][rule_id] = check
    return kinds


def _run_kind(
    rows: pl.DataFrame, kind: type[Check], checks: _Checks, run_date: date
) -> pl.DataFrame:
    """Returns the rows that one kind judges, each with its `row` number and its verdict."""
    takes = kind.takes if all(checks) else kind.takes & pl.Series(flag_by_rule(checks, rows))
    taken = rows[[*_CHECK_INPUTS, *kind.also_reads]].with_row_index("row")
    taken = taken.filter(rows.select_seq(takes).to_series())
    if taken.is_empty():
        return taken.hstack(_VERDICT.to_frame())
    judged = kind.judge(kind.with_settings(taken, checks, run_date).lazy())
    return collect(judged.cast(_VERDICT))


def _settle_exactly(
    close_calls: pl.DataFrame, checks: _Checks
) -> tuple[pl.DataFrame, dict[int, RecordError], list[Effect]]:
    """Settles the close calls exactly. Returns the verdicts, the errors by `row`, and doubts."""
    cases = close_calls.group_by(_CHECK_INPUTS).agg("row")
    answers: list[Verdict] = []
    refused: dict[int, RecordError] = {}
    doubts: list[Effect] = []
    for number, (rule_id, target, observed) in enumerate(cases[_CHECK_INPUTS].iter_rows()):
        check = cast(Check, checks[rule_id])
        if check.field and check.doubts(target, observed):
            doubts.append(Effect(OptionEntry("expect", check.field), Outcome.DOUBTED, 1))
        try:
            answers.append(check.settle(target, observed))
        except RecordError as error:
            answers.append(Verdict(agrees=False))
            refused |= dict.fromkeys(cases["row"][number], error.without_traceback())
    settled = cases.hstack(pl.DataFrame(answers, _VERDICT, orient="row")).explode("row")
    return settled, refused, doubts


def _effects_of_tolerances(
    rows: pl.DataFrame, judged: pl.DataFrame, checks: _Checks
) -> Iterator[Effect]:
    entries = {
        rule_id: ToleranceEntry(check.field, check.needs)
        for rule_id, check in enumerate(checks)
        if check and check.field
    }
    if not entries:
        return
    counts = count_by_rule(judged, checks)
    yield from (
        Effect(entry, Outcome.APPLIED, counts[rule_id]) for rule_id, entry in entries.items()
    )
    applied = {entry for rule_id, entry in entries.items() if counts[rule_id]}
    if unused := [rule_id for rule_id, entry in entries.items() if entry not in applied]:
        met = rows.select("rule_id", "target_type", "observed_type")
        met = met.filter(pl.col("rule_id").is_in(unused)).drop_nulls()
        for rule_id, target, observed, count in met.group_by(met.columns).len().iter_rows():
            yield Effect(entries[rule_id], TypesMet(target, observed), count)


class _Verdicts:
    """A verdict for every row, in NumPy arrays, which are faster than Polars' to write into."""

    def __init__(self, frame: pl.DataFrame, rules: Sequence[Rule]) -> None:
        status, are_unequal = (
            column.to_numpy() for column in frame.select_seq(_STATUS_CODE, _ARE_UNEQUAL)
        )
        self._status = status.copy()
        self._status[are_unequal & (self._status == Status.IN_TOLERANCE)] = Status.OUT_OF_TOLERANCE
        self._delta, self._allowed = np.full((2, len(frame)), np.nan)
        # For the column `rule`: each `write` appends its checks' patterns; a row points at one.
        self._patterns = [rule.condition.field if rule.condition else None for rule in rules]
        self._pattern_of_row = frame["rule_id"].to_numpy().astype(np.uint32)

    def write(self, verdicts: pl.DataFrame, checks: _Checks) -> None:
        row = verdicts["row"].to_numpy().astype(np.intp)
        # `IN_TOLERANCE` is 0, and `OUT_OF_TOLERANCE` 1.
        agrees = verdicts["agrees"]
        self._status[row] = ~(agrees.fill_null(False) if agrees.has_nulls() else agrees).to_numpy()
        self._delta[row] = verdicts["delta"].to_numpy()
        self._allowed[row] = verdicts["allowed"].to_numpy()
        self._pattern_of_row[row] = verdicts["rule_id"].to_numpy() + len(self._patterns)
        self._patterns += [check.field if check else None for check in checks]

    def add_columns(self, rows: pl.DataFrame) -> pl.DataFrame:
        return rows.with_columns_seq(
            status=pl.Series(self._status).cat.to(STATUS),
            delta=pl.Series(self._delta, nan_to_null=True),
            allowed=pl.Series(self._allowed, nan_to_null=True),
            rule=to_categories(self._patterns)[pl.Series(self._pattern_of_row)],
        )
