"""Checks a job and finds its files, rules and secrets, so that it fails before the long work."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime

from pipeline.history.snapshot import Snapshot
from pipeline.job.settings import Job, as_strings, parse_peer_settings, validate_feeds
from pipeline.read.files.finding import (
    FeedFiles,
    FileOptions,
    OwnFiles,
    file_options_of,
    find_files,
    parse_template,
)
from pipeline.read.files.formats import FORMATS
from pipeline.read.files.openers import copy_standard_input
from pipeline.read.files.units import InputFile
from pipeline.read.files.walk import Template
from pipeline.read.layout import Feed, Layout, resolve_not_before
from pipeline.read.options import STANDARD_INPUT, ArrowStream, Input, Path
from pipeline.read.records.addresses import FeedPointers
from pipeline.read.records.presets import has_manifests, rules_file
from pipeline.report.format import (
    DamagedDateError,
    Manifest,
    Secrets,
    date_or_today,
    folder_dates,
    read_manifest,
    refuse_date_folder,
    today,
)
from pipeline.rules.book import Rulebook
from pipeline.rules.files import load_rules, merge_rules, rules_files
from pipeline.rules.options import Rules
from pipeline.rules.validation import require_labels
from pipeline.rules.waivers import to_bitset
from pipeline.secrets.labels import LabelSecrecy
from pipeline.secrets.remembered import merge_secrets
from pipeline.support.errors import UsageError
from pipeline.support.storage import Location
from pipeline.syntax import pointers
from pipeline.syntax.patterns import Place
from pipeline.targets.layers.files import LayerListing, list_layers, require_layer_exists
from pipeline.targets.settings import PeerSettings, require_labels_defined


@dataclass(frozen=True)
class CheckedJob:
    job: Job
    started: datetime
    run_date: date
    report: Location
    rules: Rules
    own_rules: Rules
    """The user's rules without the preset's. Warnings are only about these."""
    label_names: frozenset[str]
    """The labels from flags and templates. An inventory adds more."""
    own_files: OwnFiles
    secrets: Secrets
    labels: LabelSecrecy
    feeds: dict[Feed, FeedFiles]
    inventory: FeedFiles | None
    layers: list[LayerListing]
    peers: PeerSettings | None

    @property
    def files(self) -> dict[Feed, list[InputFile]]:
        return {feed: found.files for feed, found in self.feeds.items()}

    @property
    def weight(self) -> int:
        return sum(file.weight for files in self.files.values() for file in files)

    @property
    def has_streams(self) -> bool:
        """Whether an input may be of unknown size, which makes `weight` a lower bound."""
        return any(not file.format.is_file for files in self.files.values() for file in files)

    def save_standard_input(self, scratch: Location) -> None:
        for files in self.files.values():
            files[:] = (
                copy_standard_input(file, scratch / "stdin") if file.is_piped else file
                for file in files
            )

    def require_labels(self, defined: Collection[str]) -> None:
        require_labels(self.rules, defined, "the set of rules")
        require_labels_defined([layer.template for layer in self.layers], self.peers, defined)


def preflight(job: Job) -> CheckedJob:
    started, run_date = datetime.now(UTC), date_or_today(job.run_date)
    job = replace(job, layout=resolve_not_before(job.layout, run_date))
    inputs, peers = validate_feeds(job), parse_peer_settings(job)
    if inputs.keys() == {"observed"}:
        # Layers and peers give targets shaped like the observed document, so both are read alike.
        job = replace(job, layout=replace(job.layout, target_at=job.layout.observed_at))
    layout = job.layout
    report = refuse_date_folder(Location.of(job.out))
    given = {
        feed: [parse_template(path, run_date) or path for path in paths]
        for feed, paths in inputs.items()
    }
    templated = (one for paths in given.values() for one in paths if isinstance(one, Template))
    label_names = frozenset(layout.labels).union(*(template.labels for template in templated))
    # With an inventory, the rules' labels are checked later, once its columns are known.
    rules = own_rules = load_rules(job.rules, label_names if job.inventory is None else None)
    if layout.preset:
        rules = merge_rules([load_rules(rules_file(layout.preset), None), own_rules])
    if peers:
        _require_no_ordered_arrays(rules)
    report.require_bucket()
    require_same_fleet(report, job.name)
    secrets = _collect_secrets(rules, report)
    labels = LabelSecrecy(secrets, vars(layout), has_feeds="pairs" not in inputs)
    _require_ids_not_secret(labels, layout, inputs)
    settings = [*rules_files(job.rules), *map(Location.of, filter(None, [job.file, job.inventory]))]
    own_files = OwnFiles(report.real_path(), frozenset(file.real_path() for file in settings))
    templates = [Template.of(given, run_date) for given in as_strings(job.layers)]
    if job.inventory is None:
        require_labels_defined(templates, peers, label_names)
    layers = list_layers(templates, labels.hides, own_files.includes)
    # A file that a layer names is not read as input, and an input in a layer's folder is no layer.
    named = (file for layer in layers for file in layer.files if file.stem is not None)
    layer_paths = {file.location.real_path() for file in named}
    not_input = own_files._replace(settings=own_files.settings | layer_paths)
    feeds = {
        feed: find_files(paths, file_options_of(layout, feed), not_input)
        for feed, paths in given.items()
    }
    input_paths = {file.location.path for found in feeds.values() for file in found.files if layers}
    for layer in layers:
        layer.files[:] = [file for file in layer.files if file.location.path not in input_paths]
        require_layer_exists(layer)
    _require_distinct_sides(layout, inputs, feeds)
    inventory = None if job.inventory is None else _find_inventory(job.inventory, own_files)
    return CheckedJob(
        job=job,
        started=started,
        run_date=run_date,
        report=report,
        rules=rules,
        own_rules=own_rules,
        label_names=label_names,
        own_files=own_files,
        secrets=secrets,
        labels=labels,
        feeds=feeds,
        inventory=inventory,
        layers=layers,
        peers=peers,
    )


def require_plausible_date(job: Job) -> None:
    """Refuses a date over a year ahead, which would stay the newest and hide every real night."""
    day, now = date_or_today(job.run_date), today()
    if not job.dry_run and (day.year - 1, day.month, day.day) > (now.year, now.month, now.day):
        raise UsageError(
            f"--run-date {day} is more than a year ahead; mend the date, or to see how the rules"
            " would judge then, add --dry-run"
        )


def require_same_fleet(report: Location, name: str | None) -> None:
    """Refuses the report of another fleet, whose night this run would replace."""
    manifest = _newest_manifest(report)
    if manifest and manifest.name not in (None, name):
        given = f"is named {name!r}" if name else "has no name"
        raise UsageError(
            f"the report {report} is that of the fleet {manifest.name!r}, and this run"
            f" {given}; give another --out, or if the fleet is the same, its --name"
        )


def _newest_manifest(report: Location) -> Manifest | None:
    """Returns the newest manifest that is not damaged."""
    for day in reversed(folder_dates(report)):
        with suppress(DamagedDateError):
            if manifest := read_manifest(report, day):
                return manifest
    return None


def _collect_secrets(rules: Rules, report: Location) -> Secrets:
    """Returns the secrets of the rules, together with those of the report's earlier runs."""
    own = rules.secrets()
    if own.arrays and any(policy.respells_values for _, policy in rules.policies()):
        fields = [*own.fields, *_respelled_secret_paths(rules)]
        own = Secrets.of(fields, rules.not_secret, own.arrays, own.key_rewrites)
    merged = own
    if folder_dates(report):
        # The folder may hold only a killed run's leftovers, and so be no report.
        with suppress(UsageError):
            merged = merge_secrets(Snapshot.of(report).secrets, own)
    # Tonight's key rewrites also apply to the patterns that come from earlier runs.
    inherited = rules.with_rewritten_keys(merged.fields.keys() - own.fields.keys())
    fields = [*own.fields, *inherited]
    return Secrets.of(fields, rules.not_secret, merged.arrays or (), merged.key_rewrites)


def _respelled_secret_paths(rules: Rules) -> Iterator[str]:
    """Yields secret patterns as the report's paths spell them, since readers apply no rewrites."""
    book = Rulebook(rules)
    for level, (_, policy) in enumerate(rules.policies()):
        ruleset = book.ruleset(to_bitset([level - 1] if level else []))
        patterns = (pattern for pattern in policy.secret_fields if pattern.startswith("/"))
        yield from (book.place(ruleset, pattern).path for pattern in patterns)


def _require_ids_not_secret(labels: LabelSecrecy, layout: Layout, feeds: Iterable[Feed]) -> None:
    """Refuses an id that is secret, as the report cannot mask ids."""
    addresses = [FeedPointers(layout, feed) for feed in feeds]
    id_pointers = [
        (address, pointers.to_text(part)) for address in addresses for part in address.id
    ]
    for address, pointer in id_pointers:
        paths = list(labels.paths_at(pointer)) if pointer else []
        covers = [labels.secrecy.reasons_at(Place(path)) for path in paths]
        patterns = (pattern for cover in covers for pattern in cover.any_value)
        # A record that is the document has its id taken out, so a final `/*` does not cover it.
        if any(not (address.is_document and pattern.endswith("/*")) for pattern in patterns):
            raise UsageError(
                f"the id at {pointer} is one of secret_fields, and the report cannot hide ids;"
                " take the id from elsewhere, or narrow the pattern"
            )
        for path in paths or [pointer]:
            if labels.secrecy.reasons_at(Place(path)).names:
                raise UsageError(
                    f"the id at {pointer} is named like a secret, and the report cannot hide ids;"
                    f" take the id from elsewhere, or if it is none, give not_secret: [{path}]"
                )


def _require_no_ordered_arrays(rules: Rules) -> None:
    for entry in (one for _, policy in rules.policies() for one in policy.arrays if one.ordered):
        raise UsageError(
            f"ordered: true at {entry.field} needs a target array, and peers agree on no order;"
            " take it out, or take out the whole entry so that the elements vote by position"
        )


def _require_distinct_sides(
    layout: Layout, inputs: Mapping[Feed, Sequence[Input]], feeds: Mapping[Feed, FeedFiles]
) -> None:
    """Refuses a job that would compare each document with itself, so that every device conforms."""
    if "pairs" in feeds and has_manifests(layout):
        raise UsageError(
            f"under --preset {layout.preset} a record is one side; give the manifests as --target,"
            " and what kubectl get prints as --observed"
        )
    if "pairs" in feeds:
        target, observed = FeedPointers(layout, "pairs").sides.values()
        if target is not None and target == observed:
            raise UsageError(
                f"both sides are read at {pointers.to_text(target)!r}, so nothing could deviate;"
                " point --target-at and --observed-at at the two documents of a record"
            )
    # A preset takes two sides out of one record, and a key may name another device of one file.
    elif (
        "target" in feeds
        and layout.target_at == layout.observed_at
        and (not layout.preset or layout.target_at is not None or has_manifests(layout))
        and layout.target_key is None
        and layout.target_id_at in (None, layout.id_at or "/doc_id")
        and (shared := _find_shared_input(inputs, feeds))
    ):
        raise UsageError(
            f"--target and --observed both read {shared} at the same place, so nothing could"
            " deviate; give each its own files, or point --target-at and --observed-at at the two"
            " documents of a record"
        )


def _find_shared_input(
    inputs: Mapping[Feed, Sequence[Input]], feeds: Mapping[Feed, FeedFiles]
) -> str | None:
    for given in inputs["target"]:
        if isinstance(given, ArrowStream) and any(given is other for other in inputs["observed"]):
            return f"one {type(given).__name__}"
    # Real paths are slow to find, so only files with the same size and times are looked at.
    versions = {file.version for file in feeds["target"].files} - {None}
    versions.intersection_update(file.version for file in feeds["observed"].files)
    targets, observed = (
        {file.location.real_path(): file for file in feeds[side].files if file.version in versions}
        for side in ("target", "observed")
    )
    return next((file.location.shown for path, file in observed.items() if path in targets), None)


def _find_inventory(given: Path, own: OwnFiles) -> FeedFiles:
    if given == STANDARD_INPUT:
        raise UsageError("--inventory takes a file, and not standard input")
    if (
        Location.of(given).is_dir()
        or len((found := find_files([os.fspath(given)], FileOptions(FORMATS["csv"]), own)).files)
        > 1
    ):
        raise UsageError(f"--inventory takes one file, and {Location.of(given)} is several")
    return found
