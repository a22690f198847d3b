"""A run's settings, and the checks that they fit together."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import Annotated, Any, cast

from pipeline.read.layout import Feed, Layout, check_layout
from pipeline.read.options import (
    STANDARD_INPUT,
    ArrowStream,
    Input,
    Option,
    OptionKind,
    Path,
    options_of,
)
from pipeline.rules import RulesSource
from pipeline.support.errors import INIT_ADVICE, UsageError
from pipeline.targets.settings import (
    DEFAULT_AGREEMENT,
    TARGET_FLAGS_HINT,
    PeerSettings,
    parse_agreement,
)

Inputs = Input | Sequence[Input]

_MAX_NAME_LENGTH = 200


@dataclass(frozen=True, kw_only=True)
class Job:
    """A run's settings. Each field is the `twindiff run` argument or flag of the same name.

    Give either `inputs` with pairs, or `observed`: files, folders, globs, URLs, or any objects
    with `__arrow_c_stream__`. The targets for `observed` come from `target`, `layers` or both, or
    else from `peers` or `peers_by`.
    `rules` is a rules file or the same options as a mapping, or a list of those.
    """

    inputs: Annotated[
        Inputs,
        Option(
            OptionKind.PATHS,
            "INPUT",
            "Files, folders, globs or URLs with pairs, or - for stdin.",
            "",
        ),
    ] = ()
    out: Annotated[Path, Option(OptionKind.PATH, "DIR", "The report: a folder or a URL.")]
    name: Annotated[
        str | None,
        Option(
            OptionKind.SCALAR,
            "NAME",
            "The fleet's name, which keeps other fleets out of its report.",
        ),
    ] = None
    rules: Annotated[
        RulesSource,
        Option(
            OptionKind.PATHS, "FILE", "Rules in JSON, YAML or TOML, each laid over those before."
        ),
    ] = None
    run_date: Annotated[
        date | None,
        Option(OptionKind.DATE, "YYYY-MM-DD", "The date to publish as. Today in UTC if not given."),
    ] = None
    target: Annotated[
        Inputs, Option(OptionKind.PATHS, "FILES", "A feed of targets, in place of pairs.")
    ] = ()
    observed: Annotated[
        Inputs, Option(OptionKind.PATHS, "FILES", "The feed of observed documents.")
    ] = ()
    layers: Annotated[
        Path | Sequence[Path],
        Option(
            OptionKind.PATHS,
            "TEMPLATE",
            "A part of the targets, as site/{site}.yaml, laid over those before.",
            "--layer",
        ),
    ] = ()
    peers: Annotated[
        bool, Option(OptionKind.SWITCH, None, "The target is what most devices of the fleet have.")
    ] = False
    peers_by: Annotated[
        str | Sequence[str],
        Option(
            OptionKind.NAMES, "LABEL", "The target is what most devices with the same label have."
        ),
    ] = ()
    agreement: Annotated[
        str | float | None,
        Option(
            OptionKind.SCALAR, "N%", f"How many peers are most. {DEFAULT_AGREEMENT} if not given."
        ),
    ] = None
    layout: Layout = field(default_factory=Layout)
    inventory: Annotated[
        Path | None,
        Option(OptionKind.PATH, "FILE", "A list of the fleet, with labels: CSV, Parquet or JSONL."),
    ] = None
    inventory_id: Annotated[
        str | None, Option(OptionKind.SCALAR, "COLUMN", "Its column of ids, if not the first.")
    ] = None
    only_deviations: Annotated[
        bool,
        Option(
            OptionKind.SWITCH,
            None,
            "Leave out the leaves that are well in tolerance, or keep them as by default.",
            "--only-deviations/--every-leaf",
        ),
    ] = False
    dry_run: Annotated[
        bool,
        Option(OptionKind.SWITCH, None, "Publish nothing, and say which deviations would change."),
    ] = False
    replace: Annotated[
        bool,
        Option(
            OptionKind.SWITCH, None, "Replace the date's run, even if that had many more devices."
        ),
    ] = False
    workers: Annotated[
        int | None,
        Option(OptionKind.COUNT, "N", "Processes to use. Up to one a core if not given."),
    ] = None
    scheduler: Annotated[
        str | None, Option(OptionKind.TEXT, "ADDRESS", "Run on this Dask cluster.")
    ] = None
    metrics: Annotated[
        Path | None, Option(OptionKind.PATH, "FILE", "Write Prometheus gauges to this file.")
    ] = None
    file: Path | None = None
    """The job file that the settings came from, which is never read as input."""

    @staticmethod
    def from_file(file: Path, **flags: Any) -> "Job":
        """Reads a job file. `flags` are keys of such a file, and override the file's."""
        # `--help` needs the options above, and should not wait for pydantic.
        from pipeline.job.job_file import read_job_file

        return build_job(read_job_file(file, RUN_OPTIONS, flags))


RUN_OPTIONS = options_of(Job) | {
    "json": Option(OptionKind.SWITCH, None, "Print the summary as one line on stdout.")
}
"""The flags of `twindiff run`, which are also the keys of a job file."""


def build_job(flags: Mapping[str, Any]) -> Job:
    """Builds a job from one flat mapping of the fields of `Job` and `Layout`, as in a job file."""
    of_layout = options_of(Layout)
    if "out" not in flags:
        raise UsageError("say where the report goes, with --out DIR or with out in a job file")
    return Job(
        layout=Layout(**{name: value for name, value in flags.items() if name in of_layout}),
        **{name: value for name, value in flags.items() if name not in (*of_layout, "json")},
    )


def validate_feeds(job: Job) -> dict[Feed, list[Input]]:
    given: dict[Feed, Inputs] = {
        "pairs": job.inputs,
        "target": job.target,
        "observed": job.observed,
    }
    lists = {feed: _as_list(inputs) for feed, inputs in given.items()}
    feeds = {feed: inputs for feed, inputs in lists.items() if inputs}
    paths = [given for inputs in feeds.values() for given in inputs if isinstance(given, str)]
    if paths.count(STANDARD_INPUT) > 1:
        raise UsageError("- is given twice, and standard input can be read only once")
    if "pairs" in feeds and len(feeds) > 1:
        raise UsageError(
            "give either INPUT or --target and --observed, not both;"
            " for several files in a feed, repeat its flag or put a glob in quotes"
        )
    _require_one_target_source(job, feeds.keys())
    if job.workers is not None and job.workers < 1:
        raise UsageError("--workers has to be 1 or more")
    name = job.name
    if name is not None and not (name.isprintable() and 0 < len(name) <= _MAX_NAME_LENGTH):
        raise UsageError(f"--name takes 1 to {_MAX_NAME_LENGTH} printable characters")
    if job.inventory_id is not None and job.inventory is None:
        raise UsageError("--inventory-id needs --inventory FILE")
    check_layout(job.layout, has_feeds="pairs" not in feeds)
    return feeds


def parse_peer_settings(job: Job) -> PeerSettings | None:
    by = tuple(sorted(set(as_strings(job.peers_by))))
    return PeerSettings(by, parse_agreement(job.agreement)) if by or job.peers else None


def _require_one_target_source(job: Job, feeds: Collection[Feed]) -> None:
    peers = "--peers-by" if job.peers_by else "--peers" if job.peers else None
    layers = "--layer" if job.layers else None
    if job.peers and job.peers_by:
        raise UsageError("give either --peers, for one group, or --peers-by LABEL, not both")
    if job.agreement is not None and not peers:
        raise UsageError("--agreement needs --peers or --peers-by LABEL")
    if peers and (layers or "target" in feeds):
        raise UsageError(
            f"{peers} takes the targets from the devices themselves, so it excludes"
            f" {layers or '--target'}; to hold a fleet to both, run it twice, into two reports"
        )
    if "observed" not in feeds and (flag := peers or layers):
        raise UsageError(
            f"{flag} makes the targets, so give the devices as --observed FILES, and no INPUT of"
            " pairs; if their documents lie within the records, add --observed-at POINTER"
        )
    if "pairs" not in feeds and "observed" not in feeds:
        raise UsageError("give an INPUT with pairs, or both --target FILES and --observed FILES")
    if "pairs" in feeds or "target" in feeds:
        return
    if not (peers or layers):
        raise UsageError(
            f"--observed needs targets: give --target FILES, {TARGET_FLAGS_HINT}; {INIT_ADVICE}"
        )
    for name in ("target_at", "target_id_at", "target_key"):
        if getattr(job.layout, name) is not None:
            flag = RUN_OPTIONS[name].flag(name)
            raise UsageError(f"{flag} is about a feed of targets, and this run has no --target")


def _as_list(inputs: Inputs) -> list[Input]:
    is_one = isinstance(inputs, str | ArrowStream | Mapping) or not isinstance(inputs, Iterable)
    return [cast(Input, inputs)] if is_one else list(cast(Iterable[Input], inputs))


def as_strings(inputs: Path | Sequence[Path]) -> list[str]:
    paths = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    return [os.fspath(path) for path in paths]
