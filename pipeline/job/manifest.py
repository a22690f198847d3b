"""Builds a run's summary and manifest from the same counts."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import cache

import msgspec

from pipeline import __version__
from pipeline.job.counts import RunTally
from pipeline.job.preflight import CheckedJob
from pipeline.job.summary import Summary, WorstPath
from pipeline.read.files.finding import FeedFiles
from pipeline.read.layout import Feed
from pipeline.read.outcomes import Outcome
from pipeline.report.format import (
    MAX_OWN_ARRAYS,
    Manifest,
    ManifestCounts,
    NamedArray,
    Secrets,
    StoredPeers,
    date_folder,
    pin_checksum,
)
from pipeline.report.stores.store import Draft
from pipeline.report.tables import STATUS_NAMES
from pipeline.report.writer import paths_by_drift
from pipeline.rules.effects import Effects
from pipeline.rules.effects import Outcome as RuleOutcome
from pipeline.rules.files import rules_hash, rules_in_force
from pipeline.rules.options import ArrayNaming, Rules
from pipeline.secrets.defaults import MAY_BE_A_VARIABLE
from pipeline.secrets.labels import mask_rules
from pipeline.secrets.secrecy import Secrecy
from pipeline.syntax.patterns import Place, literal_path

_MAX_WORST_PATHS = 5
_INVENTORY_KEYS = ("file", "id_column", "devices", "without_record", "unlisted")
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


def build_summary(
    checked: CheckedJob, draft: Draft, tally: RunTally, warnings: list[str], watch: Stopwatch
) -> Summary:
    """Builds the summary without the absent and rejected devices, which the history adds."""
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
        worst_paths=[WorstPath(*row) for row in paths_by_drift(draft, _MAX_WORST_PATHS)],
        warnings=warnings,
        seconds=watch.total(),
    )


def build_manifest(
    checked: CheckedJob, summary: Summary, tally: RunTally, files: list[str], watch: Stopwatch
) -> Manifest:
    layout, feeds, inventory = checked.job.layout, tally.all_feeds(), tally.inventory
    peers = checked.peers
    rules = msgspec.Raw(_ENCODER.encode(rules_in_force(checked.rules)))
    to_mask = _patterns_to_mask(checked.rules, checked.secrets, tally.pairs.effects)
    return Manifest(
        tool_version=__version__,
        name=checked.job.name,
        run_id=summary.run_id,
        run_date=summary.run_date,
        started_at=watch.started,
        inputs=[_describe_inputs(feed, found) for feed, found in checked.feeds.items()],
        layout=vars(layout) | {"labels": dict(layout.labels)},
        layers=msgspec.Raw(_ENCODER.encode(_describe_layers(checked, tally))),
        peers=peers
        and StoredPeers(list(peers.by), float(peers.agreement), tally.earlier_peers_date),
        only_deviations=checked.job.only_deviations,
        numbered_ids=tally.pairs.numbered > 0,
        rules=mask_rules(rules, checked.labels, to_mask),
        pins=msgspec.Raw(_ENCODER.encode(_waiver_pins(checked.rules, checked.labels.secrecy))),
        rules_hash=rules_hash(checked.rules),
        secrets=msgspec.structs.replace(checked.secrets, labels=sorted(tally.pairs.secret_labels)),
        own_arrays=_own_arrays(tally.pairs.own_arrays),
        counts=ManifestCounts(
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
        feeds={feed: _feed_counts(checked, tally, feed) for feed in checked.files},
        inventory={key: getattr(inventory, key) for key in _INVENTORY_KEYS} if inventory else None,
        warnings=list(summary.warnings),
        timings=watch.seconds | {"total": summary.seconds},
        files=files,
    )


def _describe_inputs(feed: Feed, found: FeedFiles) -> dict[str, object]:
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


def _describe_layers(checked: CheckedJob, tally: RunTally) -> list[dict[str, object]] | None:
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


def _own_arrays(entries: set[ArrayNaming]) -> list[NamedArray] | None:
    if len(entries) > MAX_OWN_ARRAYS:
        return None
    namings = sorted((naming.field, naming.members) for naming in entries)
    return [NamedArray(field, list(members) or None) for field, members in namings]


def _feed_counts(checked: CheckedJob, tally: RunTally, feed: Feed) -> dict[str, int]:
    """Counts a feed's records by outcome. The other figures add up to `records`."""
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


def _waiver_pins(rules: Rules, secrecy: Secrecy) -> dict[str, str]:
    """Returns the manifest's `pins`. A secret gets none, as a checksum would help to guess it."""

    @cache
    def is_public(path: str, type_: str | None, value: str | None) -> bool:
        if type_ not in ("string", "number"):
            return True
        is_variable = re.search(MAY_BE_A_VARIABLE, path) and not secrecy.is_exempt(path)
        return not (is_variable or secrecy.hides(Place(path), value if type_ == "string" else None))

    return {
        f"{prefix}waivers[{index}]": " ".join(
            pin_checksum(path, *leaf) for path, leaf in waiver.pins() if is_public(path, *leaf)
        )
        for prefix, policy in rules.policies()
        for index, waiver in enumerate(policy.waivers)
        if waiver.is_pinned
    }


def _patterns_to_mask(rules: Rules, secrets: Secrets, effects: Effects) -> set[str]:
    """Returns the patterns that matched a secret, and the idle wildcards that might have."""
    wildcards = (
        pattern
        for _, policy in rules.policies()
        for pattern in policy.path_patterns()
        if not literal_path(pattern)
    )
    idle = set(wildcards) - effects.rules(RuleOutcome.MATCHED_PATH) if secrets.fields else set()
    return effects.rules(RuleOutcome.MATCHED_SECRET) | idle
