"""A digest as one screen of text or Markdown, in which the text from devices is marked as such."""

import re
from collections.abc import Iterator
from datetime import date

from pipeline.base.figures import (
    contrasted,
    counted,
    figure,
    percent,
    rounded,
    spelled,
    times,
    typed,
)
from pipeline.base.vocabulary import MASK
from pipeline.report.date_reader import Row
from pipeline.report.questions import Digest


class Quoted(str):
    """Text from a device or the rules. Each format has its own way to keep it text."""


Sentence = list[str]

_FINDINGS_SHOWN = 8
_WAIVERS_SHOWN = 3
_LONGEST_NAME = 200
_FAULTS = {
    "out_of_tolerance": " are out of tolerance at ",
    "type_mismatch": " have another type at ",
    "unexpected_in_observed": " have an unexpected ",
}


def name(text: str) -> Quoted:
    return Quoted(spelled(text, _LONGEST_NAME))


def as_text(digest: Digest) -> str:
    lines = ["".join(title(digest)), *("".join(line) for line in headlines(digest))]
    findings = [f"{mark} {''.join(sentence)}" for mark, sentence in _findings(digest)]
    closing = ["".join(line) for line in _closing(digest)]
    return "\n\n".join("\n".join(part) for part in (lines, findings, closing) if part)


def as_markdown(digest: Digest) -> str:
    parts = [
        [f"**{_markdown(title(digest))}**"],
        [f"- {_markdown(line)}" for line in headlines(digest)],
        [f"{mark} {_markdown(sentence)}" for mark, sentence in _findings(digest)],
        *([_markdown(line)] for line in _closing(digest)),
    ]
    return "\n\n".join("\n".join(part) for part in parts if part)


def title(digest: Digest) -> Sentence:
    chosen = (f"{label}={value}" for label, values in digest.where.items() for value in values)
    return [
        f"Fleet drift on {digest.run_date}",
        *(part for label in chosen for part in (", ", name(label))),
    ]


def headlines(digest: Digest) -> Iterator[Sentence]:
    seen = counted(digest.seen, "device")
    share = f" ({percent(digest.conforming, digest.seen)})" if digest.seen else ""
    idle = f" Of those seen, {digest.untargeted:,} had nothing to judge."
    yield [
        f"{digest.conforming:,} of the {seen} seen conform{share}.",
        idle if digest.untargeted else "",
    ]
    if digest.missed:
        kinds = {"silent": digest.silent, "rejected": digest.rejected, "absent": digest.absent}
        why = ", ".join(f"{count:,} {kind}" for kind, count in kinds.items() if count)
        drift = f" {digest.missed_with_drift:,} had drift when last seen."
        missed = counted(digest.missed, "device")
        yield [f"Not seen: {missed} ({why}).", drift if digest.missed_with_drift else ""]
    if digest.rejects:
        yield [f"Rejected: {counted(digest.rejects, 'record')}."]
    others = {
        "ended by the rules": digest.excused,
        "unknown": digest.unknown,
        "waived": digest.waived,
    }
    leaves = f"Leaves: {digest.new:,} new, {digest.persisting:,} old, {digest.fixed:,} fixed"
    yield [leaves + "".join(f", {count:,} {kind}" for kind, count in others.items() if count) + "."]
    if digest.rules_changed:
        yield [f"The rules have changed since {digest.previous_run_date}."]


def history_note(digest: Digest) -> str:
    note = where_history_starts(digest.history_start, digest.damaged_date)
    return note if digest.previous_run_date else f"{note} So all drift counts as new."


def _findings(digest: Digest) -> Iterator[tuple[str, Sentence]]:
    for number, finding in enumerate(digest.findings[:_FINDINGS_SHOWN], start=1):
        yield f"{number}. [{finding['severity']}, {novelty(finding)}]", sentence_of(finding)


def _closing(digest: Digest) -> Iterator[Sentence]:
    if (more := digest.all_findings - _FINDINGS_SHOWN) > 0:
        yield [f"And {counted(more, 'more finding')}."]
    for waiver in digest.waivers[:_WAIVERS_SHOWN]:
        leaves = counted(waiver.leaves, "leaf", "leaves")
        yield [f"A waiver of {leaves} ends on {waiver.until}: ", name(waiver.reason)]
    if (more := len(digest.waivers) - _WAIVERS_SHOWN) > 0:
        yield [f"And {counted(more, 'more waiver')} within a week."]
    yield [history_note(digest)]


def _markdown(sentence: Sentence) -> str:
    return "".join(_code(part) if isinstance(part, Quoted) else part for part in sentence)


def _code(text: str) -> str:
    """Nothing in a code span is a link, a mention or HTML. Its fence is longer than any within."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    space = " " if not text or text[0] in "` " or text[-1] in "` " else ""
    return f"{fence}{space}{text}{space}{fence}"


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
