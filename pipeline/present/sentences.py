"""Writes a digest as one screen of text or Markdown. The page uses the same sentences."""

import re
from collections.abc import Iterator
from datetime import date
from itertools import combinations

from pipeline.query.date_reader import Row
from pipeline.query.questions import Digest
from pipeline.support.formatting import format_count, format_text, look_alike


class Quoted(str):
    """Text from a device or the rules, which each output format has to escape in its own way."""


Sentence = list[str]
"""Pieces of text, of which some are `Quoted`."""

_WAIVERS_SHOWN = 3
_MOVES_SHOWN = 5
_MAX_QUOTED_LENGTH = 200
_NO_IDS = "The records have no ids, so this date is compared with no other."


def as_text(digest: Digest) -> str:
    top = heading(digest), *_headlines(digest)
    parts = top, list(_problem_lines(digest)), list(_closing_lines(digest))
    return "\n\n".join("\n".join(map("".join, part)) for part in parts if part)


def as_markdown(digest: Digest) -> str:
    parts = [
        [f"**{_to_markdown(heading(digest))}**"],
        [f"- {_to_markdown(line)}" for line in _headlines(digest)],
        [_to_markdown(line) for line in _problem_lines(digest)],
        *([_to_markdown(line)] for line in _closing_lines(digest)),
    ]
    return "\n\n".join("\n".join(part) for part in parts if part)


def heading(digest: Digest) -> Sentence:
    chosen = (f"{label}={value}" for label, values in digest.where.items() for value in values)
    return [
        f"Fleet drift on {digest.run_date}",
        *(part for label in chosen for part in (", ", _quote(label))),
    ]


def _headlines(digest: Digest) -> Iterator[Sentence]:
    yield [f"Devices: {digest.in_words()}."]
    if notes := list(device_notes(digest)):
        yield [" ".join(notes)]
    yield [f"Problems: {describe_problem_counts(digest)}."]
    if digest.rejects:
        own = format_count(digest.rejects - digest.rejects_without_label, "record")
        more = f", and {digest.rejects_without_label:,} that may be of any device"
        yield [f"Rejected: {own}{more if digest.rejects_without_label else ''}."]
    others = {
        "ended by the rules": digest.excused,
        "unknown": digest.unknown,
        "waived": digest.waived,
    }
    leaves = f"Leaves: {digest.new:,} new, {digest.persisting:,} old, {digest.fixed:,} fixed"
    if digest.fixed_by_target:
        leaves += f" ({digest.fixed_by_target:,} only by moving the target)"
    yield [leaves + "".join(f", {count:,} {kind}" for kind, count in others.items() if count) + "."]
    if digest.moved_paths:
        yield describe_moved_paths(digest)
    if digest.rules_changed:
        yield [f"The rules have changed since {digest.previous_run_date}."]


def device_notes(digest: Digest) -> Iterator[str]:
    if digest.awaiting_rollouts:
        yield f"Of the drifting, {digest.awaiting_rollouts:,} only lag behind a moved target."
    if digest.missed_with_drift:
        yield f"Of those not judged, {digest.missed_with_drift:,} had drift when last seen."


def describe_moved_paths(digest: Digest) -> Sentence:
    paths = [part for path in digest.moved_paths[:_MOVES_SHOWN] for part in (", ", _quote(path))]
    more = len(digest.moved_paths) - _MOVES_SHOWN
    return [
        "Most peers changed at once, and their target followed, at ",
        *paths[1:],
        f" and {format_count(more, 'more path')}." if more > 0 else ".",
    ]


def describe_problem_counts(digest: Digest) -> str:
    kinds = {"new": digest.new_problems, "reopened": digest.reopened_problems}
    of_them = ", ".join(f"{count:,} {kind}" for kind, count in kinds.items() if count)
    closed = f", {digest.closed_problems:,} closed" if digest.closed_problems else ""
    return f"{digest.open_problems:,} open{f' ({of_them})' if of_them else ''}{closed}"


def history_note(digest: Digest) -> str:
    start = describe_history_start(digest.history_start, digest.damaged_date)
    notes = [_NO_IDS if digest.numbered_ids else start]
    if not digest.previous_run_date:
        notes.append("So all drift counts as new.")
    if digest.only_deviations:
        notes.append("Under --only-deviations, a moved target cannot always be seen.")
    return " ".join(notes)


def _problem_lines(digest: Digest) -> Iterator[Sentence]:
    for problem in digest.problems:
        marks = ", ".join([describe_severity(problem), *describe_changes(problem)])
        yield [f"{problem['urgency']}. {problem['problem_id']} [{marks}] ", *problem_title(problem)]


def _closing_lines(digest: Digest) -> Iterator[Sentence]:
    if more := digest.open_problems + digest.closed_problems - len(digest.problems):
        yield [f"And {format_count(more, 'more problem')}, which twindiff problems lists."]
    for waiver in digest.waivers[:_WAIVERS_SHOWN]:
        leaves = format_count(waiver.leaves, "leaf", "leaves")
        yield [f"A waiver of {leaves} ends on {waiver.until}: ", _quote(waiver.reason)]
    if (more := len(digest.waivers) - _WAIVERS_SHOWN) > 0:
        yield [f"And {format_count(more, 'more waiver')} within a week."]
    yield [history_note(digest)]


def _quote(text: str) -> Quoted:
    return Quoted(format_text(text, _MAX_QUOTED_LENGTH))


def _to_markdown(sentence: Sentence) -> str:
    return "".join(_code_span(part) if isinstance(part, Quoted) else part for part in sentence)


def _code_span(text: str) -> str:
    """Wraps text in more backticks than it holds, so none of it is a link, a mention or HTML."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    space = " " if not text or text[0] in "` " or text[-1] in "` " else ""
    return f"{fence}{space}{text}{space}{fence}"


def problem_title(problem: Row) -> Sentence:
    """Returns a problem's title. Every second part of it is text from a device or the rules."""
    pieces = list(problem["title_parts"])
    quoted = pieces[1::2]
    strictly = any(look_alike(*pair) for pair in combinations(quoted, 2))
    pieces[1::2] = [
        Quoted(format_text(text, _MAX_QUOTED_LENGTH, strictly=strictly)) for text in quoted
    ]
    return pieces


def describe_severity(problem: Row) -> str:
    """Returns a problem's severity or, if its devices differ, counts: `2 critical, 5 major`."""
    counts = [f"{count:,} {name}" for name, count in problem["severities"].items() if count]
    return ", ".join(counts) if len(counts) > 1 else str(problem["severity"])


def describe_changes(problem: Row, joined: str = "joined") -> list[str]:
    """Says in a few words what happened to a problem on its date."""
    if not problem["devices"]:
        return ["closed" if problem["state"] == "closed" else "closed here"]
    words = {"opened": ["new"], "reopened": ["reopened"]}.get(problem["state"], [])
    counted_columns = {} if words else {"joined": joined, "recovered": "no longer affected"}
    for column, word in (counted_columns | {"missed": "not seen"}).items():
        words += [f"{problem[column]:,} {word}"] if problem[column] else []
    return words if problem["followed"] is None else ["rollout", *words]


def describe_history_start(start: date, damaged_date: date | None) -> str:
    if damaged_date:
        return f"The history starts on {start}: it is cut at {damaged_date}, which is damaged."
    return f"The history starts on {start}; earlier dates were never run, or were pruned."
