"""Runs each kind of check over the rows that it takes, and settles the close calls exactly.

Nothing here knows any one kind. They are in `pipeline/rules/checks/`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import polars as pl

from pipeline.base.errors import RecordError
from pipeline.engine.frames import STATUS, collect, words
from pipeline.engine.judge.rows import Rows
from pipeline.rules.checks import CHECKS
from pipeline.rules.checks.check import Check, Verdict
from pipeline.rules.usage import EntryCheck, Usage

Checks = Sequence[Check | None]
"""One kind's check for each `rule_id`, or None where the kind does not apply."""

_VERDICT = pl.Schema({"agrees": pl.Boolean, "delta": pl.Float64, "allowed": pl.Float64})
_QUESTION = ["rule_id", "target_value", "observed_value"]


@dataclass(frozen=True)
class Checked:
    frame: pl.DataFrame
    """The rows with their final `status`, and with `delta`, `allowed` and `rule`."""
    faults: dict[int, RecordError]
    """The pairs with a value that a check refused."""


def check_values(rows: Rows, usage: Usage) -> Checked:
    """Notes in `usage` what became of the entries whose patterns it has seen match."""
    verdicts = _Verdicts(rows.frame)
    faults: dict[int, RecordError] = {}
    # Backwards, as each kind writes over the verdicts of those before it.
    for position, kind in reversed(list(enumerate(CHECKS))):
        checks = [rule.checks[position] for rule in rows.rules]
        if any(checks):
            judged = _judged(rows.frame, kind, checks)
            settled, refused = _settled(judged.filter(judged["agrees"].is_null()), checks)
            verdicts.write(judged, checks)
            verdicts.write(settled, checks)
            _note_usage(rows, judged, checks, usage)
            faults |= {rows.frame["pair"][row]: fault for row, fault in refused.items()}
    return Checked(verdicts.added_to(rows.frame), faults)


def _judged(rows: pl.DataFrame, kind: type[Check], checks: Checks) -> pl.DataFrame:
    """Returns the rows that one kind judges, each with its `row` number and its verdict."""
    takes = kind.takes
    if not all(checks):
        takes &= pl.Series([check is not None for check in checks])[rows["rule_id"]]
    taken = rows[_QUESTION].with_row_index("row").filter(rows.select(takes).to_series())
    settings = pl.DataFrame(
        pl.Series(name, [check and getattr(check, name) for check in checks], type_, strict=False)
        for name, type_ in kind.columns.items()
    )
    return collect(kind.judge(taken.hstack(settings[taken["rule_id"]]).lazy()).cast(_VERDICT))


def _settled(close: pl.DataFrame, checks: Checks) -> tuple[pl.DataFrame, dict[int, RecordError]]:
    """Returns exact verdicts on the close calls, and by `row` the errors that the checks raised."""
    if close.is_empty():
        return close, {}
    questions = close.group_by(_QUESTION).agg("row")
    answers: list[Verdict] = []
    refused: dict[int, RecordError] = {}
    for number, (rule_id, target, observed) in enumerate(questions[_QUESTION].iter_rows()):
        try:
            answers.append(cast(Check, checks[rule_id]).settle(target, observed))
        except RecordError as fault:
            answers.append(Verdict(agrees=False))
            refused |= dict.fromkeys(questions["row"][number], fault.bare())
    return questions.hstack(pl.DataFrame(answers, _VERDICT, orient="row")).explode("row"), refused


def _note_usage(rows: Rows, judged: pl.DataFrame, checks: Checks, usage: Usage) -> None:
    entries = {
        rule_id: EntryCheck(type(check), check.field)
        for rule_id, check in enumerate(checks)
        if check and check.field in usage.path_patterns and not rows.rules[rule_id].ignored
    }
    if not entries:
        return
    applied = {entries[rule_id] for rule_id in judged["rule_id"].unique() if rule_id in entries}
    usage.checks_chosen.update(entries.values())
    usage.checks_applied |= applied
    if idle := [rule_id for rule_id, entry in entries.items() if entry not in applied]:
        met = rows.frame.select("rule_id", "target_type", "observed_type")
        met = met.filter(pl.col("rule_id").is_in(idle)).drop_nulls().unique()
        usage.types_met.update((entries[rule_id], one, other) for rule_id, one, other in met.rows())


class _Verdicts:
    """A verdict for every row, in NumPy arrays, which are faster than Polars' to write into."""

    def __init__(self, rows: pl.DataFrame) -> None:
        written_alike = rows["target_value"].eq_missing(rows["observed_value"])
        self._agrees = written_alike.to_numpy(writable=True)
        self._delta, self._allowed = np.full((2, len(rows)), np.nan)
        # For the column `rule`: each `write` appends its checks' patterns; a row points at one.
        self._patterns: list[str | None] = [None]
        self._pattern_of_row = np.zeros(len(rows), np.uint32)

    def write(self, verdicts: pl.DataFrame, checks: Checks) -> None:
        row = verdicts["row"].to_numpy().astype(np.intp)
        self._agrees[row] = verdicts["agrees"].fill_null(False).to_numpy()
        self._delta[row] = verdicts["delta"].to_numpy()
        self._allowed[row] = verdicts["allowed"].to_numpy()
        self._pattern_of_row[row] = verdicts["rule_id"].to_numpy() + len(self._patterns)
        self._patterns += [check.field if check else None for check in checks]

    def added_to(self, rows: pl.DataFrame) -> pl.DataFrame:
        has_failed = (pl.col("status") == "in_tolerance") & ~pl.Series(self._agrees)
        return rows.drop("rule_id").with_columns(
            status=pl.when(has_failed).then(pl.lit("out_of_tolerance", STATUS)).otherwise("status"),
            delta=pl.Series(self._delta, nan_to_null=True),
            allowed=pl.Series(self._allowed, nan_to_null=True),
            rule=words(self._patterns)[pl.Series(self._pattern_of_row)],
        )
