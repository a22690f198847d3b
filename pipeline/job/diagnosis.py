"""Turns what a run counted into warnings, each with what would mend it."""

import re
from collections.abc import Collection, Iterator

import pyarrow.parquet as pq

from pipeline.base import pointers
from pipeline.base.errors import UsageError
from pipeline.base.tally import Tally
from pipeline.base.vocabulary import SIDES
from pipeline.job.preflight import RunPlan
from pipeline.publish.draft import Draft
from pipeline.read.files.mistaken import mistaken_format
from pipeline.read.layout import Feed
from pipeline.read.records.presets import PRESETS
from pipeline.rules.advice import idle_rules

_NAMES_SHOWN = 20
_SAMPLED_PATHS = 20_000
_LIKELY_FIELDS = {
    "--target-at": re.compile(
        r"target|desired|expected|golden|intended|wanted|spec", re.IGNORECASE
    ),
    "--observed-at": re.compile(r"observed|reported|actual|measured|current", re.IGNORECASE),
    "--id-at": re.compile(
        r"^(id|name|serial|uuid)$|^(doc|device|thing|asset).?(id|name)$", re.IGNORECASE
    ),
}


def require_something_compared(plan: RunPlan, tally: Tally) -> None:
    if tally.counts["judged"]:
        return
    if tally.counts["documents"]:
        problem = (
            "no document has a target leaf left to judge; are the targets empty, or all ignored?"
        )
    elif any(tally.counts[f"{feed} records"] for feed in plan.files):
        problem = "no record gave a document"
    else:
        problem = "the input holds no records"
    causes = [*_common_rejects(plan, tally, share=0), *_about_the_input(plan, tally)]
    raise UsageError(
        "\n  ".join([f"nothing was compared, so nothing is published: {problem}", *causes])
    )


def warnings_of(plan: RunPlan, tally: Tally, draft: Draft) -> list[str]:
    def sample_paths() -> list[str]:
        with (draft.folder / draft.file("paths", 0)).open() as stream:
            batches = pq.ParquetFile(stream).iter_batches(_SAMPLED_PATHS, columns=["path"])
            return next((batch["path"].to_pylist() for batch in batches), [])

    return [
        *_common_rejects(plan, tally, share=0.5),
        *_about_the_input(plan, tally),
        *_about_the_documents(plan, tally),
        *idle_rules(plan.rules, tally.used_rules, sample_paths),
    ]


def _common_rejects(plan: RunPlan, tally: Tally, share: float) -> Iterator[str]:
    """Says once what many rejects have in common, if they are over `share` of their feed."""
    for feed, files in plan.files.items():
        cause = next((cause for cause, _ in tally.causes.most_common() if cause[0] == feed), None)
        if cause is None:
            continue
        reason, records = cause[1], tally.counts[f"{feed} records"]
        if (count := tally.outcomes[feed, reason]) <= share * records:
            continue
        whose = "" if feed == "pairs" else f" {feed}"
        text = f"{count:,} of {records:,}{whose} records were rejected as {reason}"
        text += f", such as {tally.examples[cause]}"
        if reason == "invalid_json":
            mistakes = filter(None, map(mistaken_format, files[:_NAMES_SHOWN]))
            text += next((f"; {mistake}" for mistake in mistakes), "")
        elif reason == "unknown_target" and (fields := tally.notes["target fields"]):
            text += f"; the targets have the fields {_listed(fields)}; try --target-id-at POINTER"
        elif cause[2].startswith("the record has no ") and (
            fields := tally.notes[f"{feed} fields"]
        ):
            text += f"; the fields found are {_listed(fields)}; try {_mend(plan, fields, feed)}"
        yield text


def _mend(plan: RunPlan, fields: Collection[str], feed: Feed) -> str:
    sides = SIDES if feed == "pairs" else [feed]
    flags = " ".join(_suggest(f"--{side}-at", fields) for side in sides)
    if "POINTER" in flags:
        for name, preset in PRESETS.items():
            if name != plan.job.layout.preset and not preset.telltales.isdisjoint(fields):
                return f"--preset {name}"
    return flags


def _suggest(flag: str, fields: Collection[str]) -> str:
    likely = next(filter(_LIKELY_FIELDS[flag].search, fields), None)
    return f"{flag} {pointers.show((likely,)) if likely else 'POINTER'}"


def _about_the_input(plan: RunPlan, tally: Tally) -> Iterator[str]:
    if (pointer := plan.job.layout.latest_by) is not None and not tally.counts["with_a_rank"]:
        yield f"no record has anything at --latest-by {pointer}, so none is later than another"
    if names := plan.files_passed_over:
        yield f"files were passed over for their extension: {_listed(names)}"
    if empty := tally.notes["empty files"]:
        yield f"files hold no records: {_listed(empty)}"
    if tally.counts["documents"] and (fields := tally.notes["passed_over"]):
        yield f"fields of the records were passed over: {_listed(fields)}"


def _about_the_documents(plan: RunPlan, tally: Tally) -> Iterator[str]:
    counts = tally.counts
    if counts["numbered"]:
        fields = [name for feed in plan.files for name in tally.notes[f"{feed} fields"]]
        yield (
            f"{counts['numbered']:,} records have no id and are named FILE:NUMBER, which cannot be"
            f" followed from night to night; try {_suggest('--id-at', fields)}"
        )
    if idle := counts["documents"] - counts["judged"]:
        yield f"{idle:,} of {counts['documents']:,} documents have no target leaf left to judge"
    if "target" in plan.files and not counts["with_both_sides"]:
        yield "no id stands in both feeds, so every leaf is missing or unexpected; check --id-at"
    if unused := tally.outcomes["target", "unused"]:
        names_of_unused = _listed(tally.notes["unused"])
        yield f"golden targets that no observed record uses ({unused:,}): {names_of_unused}"
    for name, pointer in plan.job.layout.labels.items():
        if not counts[f"label {name}"]:
            yield f"no document has the label {name}: nothing was found at {pointer}"


def _listed(names: Collection[str]) -> str:
    return ", ".join([*names][:_NAMES_SHOWN]) + (" and more" if len(names) > _NAMES_SHOWN else "")
