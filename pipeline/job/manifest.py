"""The manifest, and the summary that is cut from the same figures."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

import msgspec

from pipeline import __version__
from pipeline.job.counts import RunTally
from pipeline.job.preflight import CheckedJob, pins_of, suspect_patterns
from pipeline.job.summary import Summary, WorstPath
from pipeline.read.files.finding import FeedFiles
from pipeline.read.layout import Feed
from pipeline.read.outcomes import Outcome
from pipeline.report.format import (
    MOST_OWN_ARRAYS,
    ArrayNames,
    Counts,
    Manifest,
    PeerTerms,
    date_folder,
)
from pipeline.report.stores.store import Draft
from pipeline.report.tables import STATUS_NAMES
from pipeline.report.writer import paths_by_drift
from pipeline.rules.book import rules_hash, rules_in_force
from pipeline.rules.options import ArrayNaming
from pipeline.secrets.labels import masked_rules

_WORST_PATHS = 5
_OF_INVENTORY = ("file", "id_column", "devices", "without_record", "unlisted")
_ENCODER = msgspec.json.Encoder(decimal_format="number")


class Stopwatch:
    def __init__(self, started: datetime) -> None:
        self.started = started
        self.seconds: dict[str, float] = {}

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.seconds[stage] = round(time.perf_counter() - start, 3)

    def total(self) -> float:
        return round((datetime.now(UTC) - self.started).total_seconds(), 3)


def summary_of(
    checked: CheckedJob,
    draft: Draft,
    tally: RunTally,
    warnings: list[str],
    watch: Stopwatch,
) -> Summary:
    """It lacks the absent and the rejected devices, which the history counts later."""
    feeds, pairs = tally.all_feeds(), tally.pairs
    seen = pairs.documents - pairs.silent
    judged = seen - pairs.untargeted
    return Summary(
        run_id=draft.run_id,
        run_date=checked.run_date,
        report=str(date_folder(checked.report, checked.run_date)),
        records=feeds.records,
        documents=pairs.documents,
        conforming=pairs.conforming,
        nonconforming=pairs.documents - pairs.conforming,
        drifting=judged - pairs.conforming,
        judged=judged,
        not_judged=None,
        absent=0,
        rejected=0,
        silent=pairs.silent,
        seen=seen,
        seen_conforming_share=pairs.conforming / seen if seen else None,
        untargeted=pairs.untargeted,
        waived=pairs.waived,
        left_out=feeds.outcomes[Outcome.UNMANAGED],
        rejects=feeds.rejects.total(),
        leaves={name: pairs.statuses[name] for name in STATUS_NAMES},
        worst_paths=[WorstPath(*row) for row in paths_by_drift(draft, _WORST_PATHS)],
        warnings=warnings,
        seconds=watch.total(),
    )


def manifest_of(
    checked: CheckedJob, summary: Summary, tally: RunTally, files: list[str], watch: Stopwatch
) -> Manifest:
    layout, feeds, inventory = checked.job.layout, tally.all_feeds(), tally.inventory
    rules = msgspec.Raw(_ENCODER.encode(rules_in_force(checked.rules)))
    suspects = suspect_patterns(checked.rules, checked.secrets, tally.pairs.effects)
    return Manifest(
        tool_version=__version__,
        name=checked.job.name,
        run_id=summary.run_id,
        run_date=summary.run_date,
        started_at=watch.started,
        inputs=[_inputs(feed, found) for feed, found in checked.feeds.items()],
        layout=vars(layout) | {"labels": dict(layout.labels)},
        layers=msgspec.Raw(_ENCODER.encode(_layers(checked, tally))),
        peers=PeerTerms(list(peers.by), float(peers.agreement), tally.remembered)
        if (peers := checked.peers)
        else None,
        only_deviations=checked.job.only_deviations,
        numbered_ids=tally.pairs.numbered > 0,
        rules=masked_rules(rules, checked.labels, suspects),
        pins=msgspec.Raw(_ENCODER.encode(pins_of(checked.rules, checked.labels.secrecy))),
        rules_hash=rules_hash(checked.rules),
        secrets=msgspec.structs.replace(checked.secrets, labels=sorted(tally.pairs.secret_labels)),
        own_arrays=_own_arrays(tally.pairs.own_arrays),
        counts=Counts(
            records=summary.records,
            documents=summary.documents,
            conforming=summary.conforming,
            nonconforming=summary.nonconforming,
            silent=summary.silent,
            seen=summary.seen,
            untargeted=summary.untargeted,
            rejects=summary.rejects,
            superseded=feeds.outcomes[Outcome.SUPERSEDED],
            deviations=tally.pairs.deviations,
            waived=summary.waived,
            **summary.leaves,
        ),
        rejects_by_reason={str(reason): count for reason, count in feeds.rejects.items()},
        feeds={feed: _account(checked, tally, feed) for feed in checked.files},
        inventory={key: getattr(inventory, key) for key in _OF_INVENTORY} if inventory else None,
        warnings=list(summary.warnings),
        timings=watch.seconds | {"total": summary.seconds},
        files=files,
    )


def _inputs(feed: Feed, found: FeedFiles) -> dict[str, object]:
    files = found.files
    tables = [
        {"table": file.location.shown, "version": file.version}
        for file in files
        if not file.is_listed and file.version is not None
    ]
    return {
        "feed": feed,
        "given": found.given,
        "files": len(files),
        "bytes": sum(file.size for file in files),
    } | ({"delta_tables": tables} if tables else {})


def _layers(checked: CheckedJob, tally: RunTally) -> list[dict[str, object]] | None:
    if tally.layers is None:
        return None
    digests = iter(tally.layers.digests)
    return [
        {
            "template": template.shown,
            "files": [{"file": file.shown, "sha256": next(digests)} for file in files],
        }
        for template, files, _ in checked.layers
    ]


def _own_arrays(entries: set[ArrayNaming]) -> list[ArrayNames] | None:
    if len(entries) > MOST_OWN_ARRAYS:
        return None
    namings = sorted((naming.field, naming.members) for naming in entries)
    return [ArrayNames(field, list(members) or None) for field, members in namings]


def _account(checked: CheckedJob, tally: RunTally, feed: Feed) -> dict[str, int]:
    """What became of a feed's records. The other figures add up to `records`."""
    counted = tally.feeds[feed]
    outcomes = counted.outcomes
    # A pair that is rejected as a whole stands in `rejects` as its observed record.
    is_sole_target = feed == "target" and checked.job.layout.target_key is None
    lost = tally.pairs.joined_rejects if is_sole_target else 0
    return {
        "records": counted.records,
        "compared": outcomes[Outcome.COMPARED] + outcomes[Outcome.DELIVERED] - lost,
        "rejects": counted.rejects.total(),
        "superseded": outcomes[Outcome.SUPERSEDED],
        "other_side_rejected": outcomes[Outcome.OTHER_SIDE_REJECTED] + lost,
        "unused": outcomes[Outcome.UNUSED] + outcomes[Outcome.LEFT] + outcomes[Outcome.UNMANAGED],
    }
