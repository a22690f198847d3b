"""Turns what a run counted into warnings, each with its likely fix."""

import re
from collections.abc import Iterable, Iterator, Sequence

from pipeline.base import pointers
from pipeline.base.errors import UsageError
from pipeline.base.figures import counted, some_of
from pipeline.base.vocabulary import MASK, SIDES, Reason
from pipeline.job.counts import RunTally
from pipeline.job.preflight import CheckedJob
from pipeline.publish.draft import Draft
from pipeline.publish.writer import sample_paths
from pipeline.read.files.formats import FORMAT_FLAG
from pipeline.read.files.mistaken import mistaken_format
from pipeline.read.files.units import InputFile
from pipeline.read.layout import Feed, Layout
from pipeline.read.outcomes import FeedTally, Outcome
from pipeline.read.records.headers import OBSERVED_WORDS, TARGET_WORDS, some_names
from pipeline.read.records.nesting import USUAL_SEPARATORS
from pipeline.read.records.presets import PRESETS
from pipeline.rules.advice import idle_rules
from pipeline.rules.usage import Usage
from pipeline.targets.advice import about_layers, about_peers
from pipeline.targets.settings import WAYS_TO_A_TARGET

TARGETS_AS_LAYERS = (
    "if they are a base and its overrides, give each as a layer, as in"
    " --layer base.yaml --layer 'site/{site}.yaml'"
)
_FILES_LOOKED_AT = 20
_LIKELY_FIELDS = {
    "--target-at": re.compile(TARGET_WORDS, re.IGNORECASE),
    "--observed-at": re.compile(OBSERVED_WORDS, re.IGNORECASE),
    "--id-at": re.compile(
        r"^(id|name|serial|uuid|asset|device)$|^(doc|device|thing|asset|host|serial).?(id|name|number)$",
        re.IGNORECASE,
    ),
}


def require_something_compared(checked: CheckedJob, tally: RunTally) -> None:
    misread = [name for name, feed in tally.feeds.items() if _is_all_misread(feed)]
    # The next date needs this one's, to judge a small group of peers.
    has_targets = tally.pairs.targeted or tally.pairs.targets.in_new_small_groups
    if has_targets and not misread:
        return
    if has_targets:
        problem = f"no record of the {misread[0]} feed could be read"
    elif tally.pairs.documents and (checked.layers or checked.peers):
        problem = f"no device has a target from its {'peers' if checked.peers else 'layers'}"
    elif tally.pairs.documents:
        problem = (
            "no document has a target leaf left to judge; are the targets empty, or all ignored?"
        )
    elif tally.all_feeds().records:
        problem = "no record gave a document"
    else:
        problem = "the input holds no records"
    causes = [
        *_common_rejects(checked, tally, share=0),
        *_about_the_files(checked, tally),
        *_about_the_targets(checked, tally),
    ]
    raise UsageError(
        "\n  ".join([f"nothing was compared, so nothing is published: {problem}", *causes])
    )


def _is_all_misread(feed: FeedTally) -> bool:
    """Publishing that would call every device silent or untargeted, for want of a flag."""
    return bool(feed.misread_files) and feed.rejects["invalid_json"] == feed.records


def warnings_of(checked: CheckedJob, tally: RunTally, draft: Draft) -> list[str]:
    return [
        *_common_rejects(checked, tally, share=0.5),
        *_about_the_files(checked, tally),
        *_about_the_documents(checked, tally),
        *_about_the_targets(checked, tally),
        *_about_the_inventory(tally),
        *idle_rules(
            checked.rules, tally.pairs.usage, lambda: sample_paths(draft), checked.run_date
        ),
    ]


def _common_rejects(checked: CheckedJob, tally: RunTally, share: float) -> Iterator[str]:
    """Says once what many rejects have in common, if they are over `share` of their feed."""
    for feed, read in tally.feeds.items():
        for cause, _ in read.causes.counts.most_common(1):
            count = read.rejects[cause.reason]
            if count > share * read.records:
                whose = "" if feed == "pairs" else f" {feed}"
                fix = _fix_for_rejects(checked, tally, feed, cause.reason)
                yield (
                    f"{count:,} of {read.records:,}{whose} records were rejected as"
                    f" {cause.reason}, such as {read.causes.examples[cause]}"
                    + (f"; {fix}" if fix else "")
                )


def _fix_for_rejects(
    checked: CheckedJob, tally: RunTally, feed: Feed, reason: Reason
) -> str | None:
    read = tally.feeds[feed]
    if reason == "invalid_json":
        return next(
            filter(None, map(mistaken_format, checked.files[feed][:_FILES_LOOKED_AT])), None
        )
    if reason == "unknown_target" and (fields := tally.feeds["target"].fields_found):
        return f"the targets have the fields {some_names(fields)}; try --target-id-at POINTER"
    lack_a_side = reason == "invalid_record" and 2 * read.without_a_side >= read.rejects[reason]
    if lack_a_side and (fields := read.fields_found):
        flags = likely_flags(checked.job.layout, read, feed)
        fix = f"the fields found are {some_names(fields)}; try {flags}"
        if feed == "pairs" and not re.search("--target-at /", flags):
            fix += f". If the export has no targets, give it as --observed, with {WAYS_TO_A_TARGET}"
        return fix
    return None


def _about_the_files(checked: CheckedJob, tally: RunTally) -> Iterator[str]:
    found, feeds = checked.feeds.values(), tally.all_feeds()
    if names := [name for feed in found for name in feed.other_extension]:
        may_need_format = any(feed.may_need_format for feed in found)
        fix = f"; to read them, give {FORMAT_FLAG}" if may_need_format else ""
        yield f"files were passed over for their extension: {some_of(names)}{fix}"
    if names := [name for feed in found for name in feed.hidden]:
        yield (
            f"names that start with _ or . were passed over: {some_of(names)};"
            " to read one, rename it or give it as an input of its own"
        )
    if feeds.misread_files:
        yield (
            "files whose names do not tell their format are no JSONL:"
            f" {some_of(feeds.misread_files)}; say what they are with {FORMAT_FLAG}"
        )
    if feeds.empty_files:
        yield f"files hold no records: {some_of(feeds.empty_files)}"
    if totals := feeds.files_with_totals:
        yield f"the last row looks like a total, and was read as a record, in {some_of(totals)}"
    yield from about_yaml(feeds)


def about_yaml(read: FeedTally) -> Iterator[str]:
    if count := read.ambiguous_values:
        yield (
            f"YAML 1.1 reads {counted(count, 'plain value')} differently, as it does yes and"
            f" 1_000; the first is at {next(iter(read.ambiguous_places))}. If the files are"
            " written as for Ansible or Kubernetes, give --yaml 1.1, and else --yaml 1.2"
        )


def _about_the_documents(checked: CheckedJob, tally: RunTally) -> Iterator[str]:
    feeds, pairs = tally.all_feeds(), tally.pairs
    if pairs.documents and feeds.fields_passed_over:
        yield f"fields of the records were passed over: {some_names(feeds.fields_passed_over)}"
    if pairs.numbered:
        feed: Feed = "pairs" if "pairs" in tally.feeds else "observed"
        yield (
            "the records have no id and are named FILE:NUMBER, so this date is compared with no"
            f" other; try {likely_id_flag(tally.feeds[feed], checked.files[feed])}"
        )
    if pairs.refusals:
        codes = (f"{count:,} with {code}" for code, count in sorted(pairs.refusals.items()))
        yield (
            f"devices refused {pairs.refusals.total():,} desired properties, which deviate whatever"
            f" their values: {some_of(codes)}"
        )
    if "target" in tally.feeds and not pairs.joined:
        so = (
            "no device has a target record"
            if checked.layers
            else "every leaf is missing or unexpected"
        )
        yield f"no id stands in both feeds, so {so}; check --id-at"
    if unused := feeds.outcomes[Outcome.UNUSED]:
        names = some_of(feeds.unused_targets)
        yield f"golden targets that no observed record uses ({unused:,}): {names}"
    for name, pointer in checked.job.layout.labels.items():
        if name not in pairs.labels:
            yield f"no document has the label {name}: nothing was found at {pointer}"
    for name in sorted(pairs.secret_labels):
        yield f"the label {name} may hold a secret, so it is shown as {MASK}"


def _about_the_targets(checked: CheckedJob, tally: RunTally) -> Iterator[str]:
    yield from about_layers(checked.layers, tally.pairs.targets)
    if checked.peers:
        yield from about_peers(checked.peers, tally.pairs.targets)
    yield from dict.fromkeys(_about_the_arrays(checked, tally.pairs.usage))
    if len(checked.files.get("target", ())) > 1:
        clash = tally.feeds["target"].rejects["duplicate_id"]
        if clash or not tally.pairs.joined:
            fault = "clash" if clash else "are no devices of --observed"
            yield (
                f"the ids in the --target files {fault}, and such files are never merged;"
                f" {TARGETS_AS_LAYERS}"
            )


def _about_the_arrays(checked: CheckedJob, usage: Usage) -> Iterator[str]:
    for entry in (naming for _, policy in checked.rules.policies() for naming in policy.arrays):
        if entry.merge and not checked.layers:
            yield f"merge: true does nothing at {entry.field}, as this run has no --layer"
        if entry in usage.namings_pairing and checked.peers:
            yield (
                f"peers compare the objects and arrays in {entry.field} by position, though it is"
                " unordered; objects can be matched by a key"
            )


def _about_the_inventory(tally: RunTally) -> Iterator[str]:
    if not ((match := tally.inventory) and match.unlisted):
        return
    fix = f"; {match.spelling}" if match.spelling else ""
    yield (
        f"devices that the inventory does not list ({match.unlisted:,}),"
        f" such as {some_of(match.unlisted_ids)}{fix}"
    )


def likely_flags(layout: Layout, read: FeedTally, feed: Feed) -> str:
    fields, inner = read.fields_found, read.inner_fields
    sides = SIDES if feed == "pairs" else [feed]
    flags = " ".join(_guess(f"--{side}-at", fields, inner) for side in sides)
    for separator in () if layout.nest else USUAL_SEPARATORS:
        starts = [
            start.removesuffix(separator) for start in read.name_starts if start.endswith(separator)
        ]
        nested = " ".join(_guess(f"--{side}-at", starts) for side in sides)
        if starts and ("POINTER" not in nested or "POINTER" in flags):
            flags = f"--nest {separator} {nested}"
            break
    # A shadow has its sides in its state, and a device twin in its properties.
    if "POINTER" in flags or re.search("/(state|properties)/(desired|reported)", flags):
        for name, preset in PRESETS.items():
            if name != layout.preset and not set(fields).isdisjoint(preset.telltales):
                return f"--preset {name}"
    id_flag = _guess("--id-at", fields)
    knows_its_ids = layout.id_at or layout.id_from_path or layout.preset or "doc_id" in fields
    return flags if knows_its_ids or "POINTER" in id_flag else f"{flags} {id_flag}"


def likely_id_flag(read: FeedTally, files: Sequence[InputFile]) -> str:
    if 1 < read.records == len(files):
        return "--id-from-path"
    return _guess("--id-at", (), (pointer for pointer in read.scalars if pointer.count("/") <= 2))


def _guess(flag: str, fields: Iterable[str], inner: Iterable[str] = ()) -> str:
    """`inner` are pointers to the members of those fields."""
    found = (*(pointers.show((name,)) for name in fields), *inner)
    likely = (
        pointer for pointer in found if _LIKELY_FIELDS[flag].search(pointer.rpartition("/")[2])
    )
    return f"{flag} {next(likely, 'POINTER')}"
