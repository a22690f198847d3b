"""All that describes one run."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from datetime import date
from typing import Any

from pipeline.base.errors import UsageError
from pipeline.read.layout import Feed, Layout, check_layout
from pipeline.rules.files import RulesSource

Path = str | os.PathLike[str]
Inputs = Path | Sequence[Path]

_LONGEST_NAME = 200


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
    name: str | None = None
    inventory: Path | None = None
    inventory_id: str | None = None
    dry_run: bool = False
    file: Path | None = None
    """The job file that it was read from, which is never taken for input."""

    @staticmethod
    def from_file(file: Path, **flags: Any) -> "Job":
        """Reads a job file. `flags` are keys of such a file, and beat its own."""
        from pipeline.job.job_file import with_job_file

        return job_of(with_job_file(file, flags))


def job_of(flags: Mapping[str, Any]) -> Job:
    """Takes the fields of a `Job` and of its `Layout` side by side, as a job file has them."""
    of_layout = {one.name for one in fields(Layout)}
    if "out" not in flags:
        raise UsageError("say where the report goes, with --out DIR or with out in a job file")
    return Job(
        layout=Layout(**{name: value for name, value in flags.items() if name in of_layout}),
        **{name: value for name, value in flags.items() if name not in (*of_layout, "json")},
    )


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
    if job.name is not None and not (job.name.isprintable() and 0 < len(job.name) <= _LONGEST_NAME):
        raise UsageError(f"--name takes 1 to {_LONGEST_NAME} printable characters")
    if job.inventory_id is not None and job.inventory is None:
        raise UsageError("--inventory-id needs --inventory FILE")
    check_layout(job.layout, has_feeds="pairs" not in feeds)
    return feeds


def _listed(inputs: Inputs) -> list[str]:
    paths = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    return [os.fspath(path) for path in paths]
