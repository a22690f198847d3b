"""A digest as one screen of text or Markdown, for a chat or a ticket."""

import re
from collections.abc import Iterator

from pipeline.present.figures import counted, percent
from pipeline.present.sentences import (
    Quoted,
    Sentence,
    name,
    novelty,
    sentence_of,
    where_history_starts,
)
from pipeline.report.digest import Digest

_FINDINGS_SHOWN = 8
_WAIVERS_SHOWN = 3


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
    return [f"Fleet drift on {digest.run_date}", *(p for one in chosen for p in (", ", name(one)))]


def headlines(digest: Digest) -> Iterator[Sentence]:
    seen = counted(digest.seen, "device")
    share = f" ({percent(digest.conforming, digest.seen)})" if digest.seen else ""
    idle = f" Of those seen, {digest.untargeted:,} had nothing to judge." * bool(digest.untargeted)
    yield [f"{digest.conforming:,} of the {seen} seen conform{share}.{idle}"]
    if digest.missed:
        kinds = {"silent": digest.silent, "rejected": digest.rejected, "absent": digest.absent}
        why = ", ".join(f"{count:,} {kind}" for kind, count in kinds.items() if count)
        drift = f" {digest.missed_with_drift:,} had drift when last seen." * bool(
            digest.missed_with_drift
        )
        yield [f"Not seen: {counted(digest.missed, 'device')} ({why}).{drift}"]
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
