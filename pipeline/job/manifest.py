"""The manifest, and the summary that is cut from the same figures."""

import hashlib
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from datetime import UTC, datetime
from typing import Any, get_args

import msgspec

from pipeline.base.report_format import FORMAT_VERSION, date_folder
from pipeline.base.tally import Tally
from pipeline.base.version import VERSION
from pipeline.base.vocabulary import STATUS_NAMES, Reason
from pipeline.job.preflight import RunPlan
from pipeline.job.summary import Summary, WorstPath
from pipeline.publish.draft import Draft
from pipeline.read.layout import Feed
from pipeline.rules.files import rules_in_force, rules_to_json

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
    plan: RunPlan,
    draft: Draft,
    tally: Tally,
    worst: list[WorstPath],
    warnings: list[str],
    watch: Stopwatch,
) -> Summary:
    counts = tally.counts
    return Summary(
        run_id=draft.run_id,
        run_date=plan.run_date,
        report=str(date_folder(plan.report, plan.run_date)),
        records=sum(counts[f"{feed} records"] for feed in plan.files),
        documents=counts["documents"],
        conforming=counts["conforming"],
        nonconforming=counts["documents"] - counts["conforming"],
        rejects=sum(_rejects(tally, feed).total() for feed in plan.files),
        leaves={name: counts[name] for name in STATUS_NAMES},
        worst_paths=worst,
        warnings=warnings,
        seconds=watch.total(),
    )


def manifest_of(
    plan: RunPlan, summary: Summary, tally: Tally, files: Sequence[str], watch: Stopwatch
) -> bytes:
    layout = plan.job.layout
    headline = ("records", "documents", "conforming", "nonconforming", "rejects")
    manifest = {
        "format_version": FORMAT_VERSION,
        "tool_version": VERSION,
        "run_id": summary.run_id,
        "run_date": summary.run_date,
        "started_at": watch.started,
        "inputs": [
            {
                "feed": feed,
                "given": plan.inputs[feed],
                "files": len(found),
                "bytes": sum(one.size for one in found),
            }
            for feed, found in plan.files.items()
        ],
        "layout": {field.name: getattr(layout, field.name) for field in fields(layout)}
        | {"labels": dict(layout.labels)},
        "only_deviations": plan.job.only_deviations,
        "rules": rules_in_force(plan.rules),
        "rules_hash": hashlib.sha256(rules_to_json(plan.rules).encode()).hexdigest(),
        "counts": {
            **{name: getattr(summary, name) for name in headline},
            "superseded": sum(tally.outcomes[feed, "superseded"] for feed in plan.files),
            "nothing_to_judge": summary.documents - tally.counts["judged"],
            "deviations": tally.counts["deviations"],
            **summary.leaves,
        },
        "rejects_by_reason": sum((_rejects(tally, feed) for feed in plan.files), Counter()),
        "feeds": {feed: _account(plan, tally, feed) for feed in plan.files},
        "warnings": summary.warnings,
        "timings": watch.seconds | {"total": summary.seconds},
        "files": files,
    }
    return msgspec.json.format(_ENCODER.encode(manifest)) + b"\n"


def _rejects(tally: Tally, feed: Feed) -> Counter[str]:
    return +Counter({reason: tally.outcomes[feed, reason] for reason in get_args(Reason)})


def _account(plan: RunPlan, tally: Tally, feed: Feed) -> dict[str, Any]:
    """What became of a feed's records. The other figures add up to `records`."""
    outcomes = {outcome: count for (of, outcome), count in tally.outcomes.items() if of == feed}
    # A pair that is rejected as a whole stands in `rejects` as its observed record.
    is_sole_target = feed == "target" and plan.job.layout.target_key is None
    lost = tally.counts["lost_targets"] if is_sole_target else 0
    return {
        "records": tally.counts[f"{feed} records"],
        "compared": outcomes.get("compared", 0) + outcomes.get("delivered", 0) - lost,
        "rejects": _rejects(tally, feed).total(),
        "superseded": outcomes.get("superseded", 0),
        "other_side_rejected": outcomes.get("other_side_rejected", 0) + lost,
        "unused": outcomes.get("unused", 0),
    }
