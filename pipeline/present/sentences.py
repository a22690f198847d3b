"""Says a row of `findings` as a sentence, in which the text from devices is marked as such."""

from collections.abc import Iterator
from datetime import date

from pipeline.base.vocabulary import MASK
from pipeline.present.figures import (
    contrasted,
    counted,
    figure,
    percent,
    rounded,
    spelled,
    times,
    typed,
)
from pipeline.report.history import Row


class Quoted(str):
    """Text from a device or the rules. Each format has its own way to keep it text."""


Sentence = list[str]

_LONGEST_NAME = 200
_FAULTS = {
    "out_of_tolerance": " are out of tolerance at ",
    "type_mismatch": " have another type at ",
    "unexpected_in_observed": " have an unexpected ",
}


def name(text: str) -> Quoted:
    return Quoted(spelled(text, _LONGEST_NAME))


def sentence_of(finding: Row) -> Sentence:
    worst, path, count = finding["worst"], name(finding["path"]), finding["documents"]
    who = [name(worst["doc_id"])] if count == 1 else [counted(count, "device"), *_label(finding)]
    if finding["status"] == "missing_in_observed":
        what = [" lacks " if count == 1 else " lack ", path]
    elif count == 1 or finding["observed_value"] is not None:
        what = [" has " if count == 1 else " have ", *_value(finding, path)]
    else:
        what = [_FAULTS[finding["status"]], path, *_expected(worst)]
    size = list(_size(worst))
    if size and count > 1:
        size = ["; the worst is ", name(worst["doc_id"]), ", ", *size]
    elif size:
        size = [": ", *size]
    return [*who, *what, *size, "."]


def where_history_starts(start: date, damaged_date: date | None) -> str:
    if damaged_date:
        return f"The history starts on {start}: it is cut at {damaged_date}, which is damaged."
    return f"The history starts on {start}: older dates were cut by prune, or never run."


def novelty(finding: Row) -> str:
    new = finding["new_documents"]
    return "new" if new == finding["documents"] else f"{new:,} new" if new else "old"


def _label(finding: Row) -> Iterator[str]:
    if finding["label"] is not None:
        holders, count = finding["with_label"], finding["documents"]
        yield f", {'all' if holders == count else percent(holders, count) + ' of them'} with "
        yield from (name(finding["label"]), " ", name(finding["value"]), ",")


def _value(finding: Row, path: Quoted) -> Iterator[str]:
    worst = finding["worst"]
    target, observed = contrasted(finding["target_value"], worst["observed_value"])
    if observed == MASK:
        is_extra = finding["status"] == "unexpected_in_observed"
        yield from ("an unexpected secret at " if is_extra else "the wrong secret at ", path)
        return
    yield from (Quoted(typed(worst["observed_type"], observed)), " at ", path)
    if worst["expected"]:
        yield from _expected(worst)
    elif finding["status"] == "unexpected_in_observed":
        yield ", which is unexpected"
    elif target is not None or (finding["documents"] == 1 and worst["target_type"]):
        yield from (", not ", Quoted(typed(worst["target_type"], target)))


def _expected(worst: Row) -> Iterator[str]:
    if worst["expected"] not in (None, MASK):
        yield from (", expected ", name(worst["expected"]))


def _size(worst: Row) -> Iterator[str]:
    delta, _ = rounded(worst["delta"], worst["allowed"])
    if delta:
        yield figure(abs(delta))
        if worst["unit"]:
            yield from (" ", name(worst["unit"]))
        yield " over" if delta > 0 else " under"
        if worst["allowed"]:
            yield f", {times(abs(worst['delta']) / worst['allowed'])} what is allowed"
