"""Turns a run's counts into warnings, or an error if nothing was compared. Nothing is guessed."""

from collections.abc import Iterator, Sequence

from pipeline.job.counts import RunTally
from pipeline.job.preflight import CheckedJob
from pipeline.read.files.formats import FORMAT_FLAG
from pipeline.read.layout import Feed, Layout
from pipeline.read.outcomes import FeedTally, Outcome
from pipeline.read.records.addresses import FeedPointers
from pipeline.read.records.flat import list_some_names
from pipeline.report.stores.store import Draft
from pipeline.report.tables import MASK
from pipeline.report.writer import sample_paths
from pipeline.rules.effects import Effects, rule_warnings
from pipeline.rules.effects import Outcome as RuleOutcome
from pipeline.support.errors import INIT_ADVICE, UsageError
from pipeline.support.formatting import format_count, format_list
from pipeline.syntax import pointers
from pipeline.targets.layers.files import LayerListing
from pipeline.targets.settings import MIN_PEERS, PeerSettings
from pipeline.targets.source import TargetTally

USE_LAYERS_HINT = (
    "if they are a base and its overrides, give each as a layer, as in"
    " --layer base.yaml --layer 'site/{site}.yaml'"
)
_MISREAD_REASONS = ("invalid_json", "invalid_record", "unknown_target", "duplicate_id", "too_large")
"""The reasons for which most records are rejected when the flags do not fit them."""
_WARNING_REJECT_SHARE = 0.5
"""Above this share of a feed, rejects are more likely due to the flags than to the records."""


def require_something_compared(checked: CheckedJob, tally: RunTally) -> None:
    misread = [name for name, feed in tally.feeds.items() if _is_all_misread(feed)]
    # A new small group of peers has no target yet, but the next date needs this date to judge it.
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
        *_reject_warnings(tally, min_share=0),
        *_file_warnings(checked, tally),
        *_target_warnings(checked, tally),
    ]
    if not any(cause.endswith(INIT_ADVICE) for cause in causes):
        causes.append(INIT_ADVICE)
    raise UsageError(
        "\n  ".join([f"nothing was compared, so nothing is published: {problem}", *causes])
    )


def _is_all_misread(feed: FeedTally) -> bool:
    """Whether the whole feed was read in the wrong format, so that no device could be judged."""
    return bool(feed.misread_files) and feed.rejects["invalid_json"] == feed.records


def collect_warnings(checked: CheckedJob, tally: RunTally, draft: Draft) -> list[str]:
    return [
        *_reject_warnings(tally, min_share=_WARNING_REJECT_SHARE),
        *_file_warnings(checked, tally),
        *_document_warnings(checked, tally),
        *_target_warnings(checked, tally),
        *_inventory_warnings(tally),
        *rule_warnings(
            checked.own_rules, tally.pairs.effects, lambda: sample_paths(draft), checked.run_date
        ),
    ]


def _reject_warnings(tally: RunTally, min_share: float) -> Iterator[str]:
    """Yields each feed's commonest reason to reject, if it hit over `min_share` of the records."""
    for feed, read in tally.feeds.items():
        for cause, _ in read.causes.counts.most_common(1):
            count = read.rejects[cause.reason]
            if count > min_share * read.records:
                whose = "" if feed == "pairs" else f" {feed}"
                yield (
                    f"{count:,} of {read.records:,}{whose} records were rejected as"
                    f" {cause.reason}, such as {read.causes.examples[cause]}"
                    + (f"; {INIT_ADVICE}" if cause.reason in _MISREAD_REASONS else "")
                )


def _file_warnings(checked: CheckedJob, tally: RunTally) -> Iterator[str]:
    found, feeds = checked.feeds.values(), tally.all_feeds()
    if names := [name for feed in found for name in feed.other_extension]:
        may_need_format = any(feed.may_need_format for feed in found)
        fix = f"; to read them, give {FORMAT_FLAG}" if may_need_format else ""
        yield f"files were passed over for their extension: {format_list(names)}{fix}"
    if names := [name for feed in found for name in feed.hidden]:
        yield (
            f"names that start with _ or . were passed over: {format_list(names)};"
            " to read one, rename it or give it as an input of its own"
        )
    if feeds.misread_files:
        yield (
            "files whose names do not tell their format are no JSONL:"
            f" {format_list(feeds.misread_files)}; say what they are with {FORMAT_FLAG}"
        )
    if feeds.empty_files:
        yield f"files hold no records: {format_list(feeds.empty_files)}"
    if rows := [*feeds.rows_left_out, *(tally.inventory.left_out if tally.inventory else ())]:
        yield f"rows of CSV files were left out: {format_list(rows)}"
    yield from yaml_warnings(feeds)


def yaml_warnings(read: FeedTally) -> Iterator[str]:
    if count := read.ambiguous_values:
        yield (
            f"YAML 1.1 reads {format_count(count, 'plain value')} differently, as it does yes and"
            f" 1_000; the first is at {next(iter(read.ambiguous_locations))}. If the files are"
            " written as for Ansible or Kubernetes, give --yaml 1.1, and else --yaml 1.2"
        )


def _document_warnings(checked: CheckedJob, tally: RunTally) -> Iterator[str]:
    feeds, pairs = tally.all_feeds(), tally.pairs
    if pairs.documents and feeds.skipped_fields:
        yield f"fields of the records were passed over: {list_some_names(feeds.skipped_fields)}"
    if pairs.numbered:
        feed: Feed = "pairs" if "pairs" in tally.feeds else "observed"
        where = describe_id_pointer(checked.job.layout, feed)
        yield (
            f"the records have no id{where} and are named FILE:NUMBER,"
            f" so this date is compared with no other; {INIT_ADVICE}"
        )
    if pairs.refusals:
        codes = (f"{count:,} with {code}" for code, count in sorted(pairs.refusals.items()))
        yield (
            f"devices refused {pairs.refusals.total():,} desired properties, which deviate whatever"
            f" their values: {format_list(codes)}"
        )
    if "target" in tally.feeds and not pairs.joined:
        effect = (
            "no device has a target record"
            if checked.layers
            else "every leaf is missing or unexpected"
        )
        yield f"no id stands in both feeds, so {effect}; {INIT_ADVICE}"
    if unused := feeds.outcomes[Outcome.UNUSED]:
        names = format_list(feeds.unused_targets)
        yield f"golden targets that no observed record uses ({unused:,}): {names}"
    for name, pointer in checked.job.layout.labels.items():
        if name not in pairs.labels:
            yield f"no document has the label {name}: nothing was found at {pointer}"
    for name in sorted(pairs.secret_labels):
        yield f"the label {name} may hold a secret, so it is shown as {MASK}"


def _target_warnings(checked: CheckedJob, tally: RunTally) -> Iterator[str]:
    yield from _layer_warnings(checked.layers, tally.pairs.targets)
    if checked.peers:
        yield from _peer_warnings(checked.peers, tally.pairs.targets)
    yield from dict.fromkeys(_array_warnings(checked, tally.pairs.effects))
    if len(checked.files.get("target", ())) > 1 and not checked.job.layout.preset:
        clash = tally.feeds["target"].rejects["duplicate_id"]
        if clash or not tally.pairs.joined:
            problem = "clash" if clash else "are no devices of --observed"
            yield (
                f"the ids in the --target files {problem}, and such files are never merged;"
                f" {USE_LAYERS_HINT}"
            )


def _layer_warnings(layers: Sequence[LayerListing], tally: TargetTally) -> Iterator[str]:
    for template, files, _ in layers:
        skipped = f"the layer {template.shown} was skipped for"
        for label in template.labels:
            if count := tally.missing_label[label]:
                yield f"{skipped} {format_count(count, 'device')} with no label {label}"
            if count := tally.slash_in_label[label]:
                yield f"{skipped} {format_count(count, 'device')} with a slash in the label {label}"
        if not files:
            yield f"no file fits the layer {template.shown}"
    shown = [file.shown for layer in layers for file in layer.files]
    used = {shown[row] for row in tally.files_used}
    near_misses = (name for layer in layers for name in layer.near_misses)
    if unused := [name for name in dict.fromkeys([*near_misses, *shown]) if name not in used]:
        yield f"files of the layers that no device used ({len(unused):,}): {format_list(unused)}"


def _peer_warnings(peers: PeerSettings, tally: TargetTally) -> Iterator[str]:
    for label in peers.by:
        if count := tally.missing_label[label]:
            yield f"there are no peers for {format_count(count, 'device')} with no label {label}"
    if count := tally.without_peers:
        yield f"there are no peers for {format_count(count, 'device')}, as no other reported"
    if count := tally.in_new_small_groups:
        yield (
            f"a group of under {MIN_PEERS} is judged from its second date on, so this one"
            f" leaves {format_count(count, 'device')} untargeted"
        )
    if count := tally.with_no_agreed_value:
        yield f"the peers of {format_count(count, 'device')} agree on no value; {INIT_ADVICE}"


def _array_warnings(checked: CheckedJob, effects: Effects) -> Iterator[str]:
    for entry in (naming for _, policy in checked.own_rules.policies() for naming in policy.arrays):
        if entry.merge and not checked.layers:
            yield f"merge: true does nothing at {entry.field}, as this run has no --layer"
        if effects.has(entry, RuleOutcome.PAIRED) and checked.peers:
            yield (
                f"peers compare the objects and arrays in {entry.field} by position, though it is"
                " unordered; objects can be matched by a key"
            )


def _inventory_warnings(tally: RunTally) -> Iterator[str]:
    if (coverage := tally.inventory) and coverage.unlisted:
        fix = f"; {coverage.spelling}" if coverage.spelling else ""
        yield (
            f"devices that the inventory does not list ({coverage.unlisted:,}),"
            f" such as {format_list(coverage.unlisted_ids)}{fix}"
        )


def describe_id_pointer(layout: Layout, feed: Feed) -> str:
    parts = FeedPointers(layout, feed).id
    return f" at {pointers.to_text(parts[0])}" if parts else ""
