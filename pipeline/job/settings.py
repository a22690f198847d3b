"""All that describes one run."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import date

from pipeline.base.errors import UsageError
from pipeline.read.layout import Feed, Layout, check_layout
from pipeline.rules.files import RulesSource

Path = str | os.PathLike[str]
Inputs = Path | Sequence[Path]


@dataclass(frozen=True, kw_only=True)
class Job:
    """A run's settings. Each field is the `twindiff run` argument or flag of the same name.

    Give either `inputs`, or both `target` and `observed`: files, folders, globs or URLs.
    `rules` is a rules file or the same options as a mapping, or a list of those.
    """

    out: Path
    inputs: Inputs = ()
    target: Inputs = ()
    observed: Inputs = ()
    rules: RulesSource = None
    layout: Layout = field(default_factory=Layout)
    run_date: date | None = None
    only_deviations: bool = False
    workers: int | None = None
    scheduler: str | None = None
    metrics: Path | None = None


def checked_feeds(job: Job) -> dict[Feed, list[str]]:
    given: dict[Feed, Inputs] = {
        "pairs": job.inputs,
        "target": job.target,
        "observed": job.observed,
    }
    feeds = {feed: paths for feed, inputs in given.items() if (paths := _listed(inputs))}
    if "pairs" in feeds and len(feeds) > 1:
        raise UsageError(
            "give either INPUT or --target and --observed, not both;"
            " for several files in a feed, repeat its flag or put a glob in quotes"
        )
    if feeds.keys() not in ({"pairs"}, {"target", "observed"}):
        raise UsageError("give an INPUT with pairs, or both --target FILES and --observed FILES")
    if job.workers is not None and job.workers < 1:
        raise UsageError("--workers has to be 1 or more")
    check_layout(job.layout, has_feeds="pairs" not in feeds)
    return feeds


def _listed(inputs: Inputs) -> list[str]:
    paths = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    return [os.fspath(path) for path in paths]
