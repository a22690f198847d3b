"""The secrets of one run: those of its rules, and those that its report remembers.

Checks a job, and refuses all that can be refused before any work is done.
"""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime
from functools import cache

from pipeline.history.snapshot import Snapshot
from pipeline.job.settings import Job, checked_feeds, listed, peers_of
from pipeline.read.files.finding import (
    FeedFiles,
    OwnFiles,
    Reading,
    find_files,
    reading_of,
    template_in,
)
from pipeline.read.files.formats import FORMATS
from pipeline.read.files.openers import saved
from pipeline.read.files.units import InputFile
from pipeline.read.files.walk import Template
from pipeline.read.layout import Feed, Layout, dated
from pipeline.read.options import STANDARD_INPUT, ArrowStream, Input, Path
from pipeline.read.records.addresses import Addresses
from pipeline.read.records.presets import has_manifests, rules_file
from pipeline.report.format import (
    DamagedDateError,
    Manifest,
    Secrets,
    folder_dates,
    pin_of,
    plain_date,
    read_manifest,
    require_whole_report,
    today,
)
from pipeline.rules.book import Rulebook, laid_over, load_rules, rules_files
from pipeline.rules.effects import Effects, Outcome
from pipeline.rules.options import Rules
from pipeline.rules.validation import require_labels
from pipeline.rules.waivers import as_set
from pipeline.secrets.defaults import MAY_BE_A_VARIABLE
from pipeline.secrets.labels import LabelSecrecy
from pipeline.secrets.remembered import carried_on
from pipeline.secrets.secrecy import Secrecy
from pipeline.support.errors import UsageError
from pipeline.support.storage import Location
from pipeline.syntax import pointers
from pipeline.syntax.patterns import Place, literal_path
from pipeline.targets.layers.files import Listing, list_layers, require_a_file
from pipeline.targets.settings import Peers, require_defined


def secrets_of_run(rules: Rules, report: Location) -> Secrets:
    own = rules.secrets()
    if own.arrays and any(policy.respells_values for _, policy in rules.policies()):
        own = Secrets.of(
            [*own.fields, *_respelled(rules)], rules.not_secret, own.arrays, own.key_rewrites
        )
    both = own
    if folder_dates(report):
        # The folder may have only what a killed run has left.
        with suppress(UsageError):
            both = carried_on(Snapshot.of(report).secrets, own)
    # A pattern that only the report remembers has to follow its keys, too.
    remembered = rules.with_rewritten_keys(both.fields.keys() - own.fields.keys())
    return Secrets.of(
        [*own.fields, *remembered], rules.not_secret, both.arrays or (), both.key_rewrites
    )


def _respelled(rules: Rules) -> Iterator[str]:
    """Readers know nothing of `rewrites`, so they also get the names as paths have them."""
    book = Rulebook(rules)
    for level, (_, policy) in enumerate(rules.policies()):
        ruleset = book.ruleset(as_set([level - 1] if level else []))
        patterns = (pattern for pattern in policy.secret_fields if pattern.startswith("/"))
        yield from (book.place(ruleset, pattern).path for pattern in patterns)


def require_open_ids(labels: LabelSecrecy, layout: Layout, feeds: Iterable[Feed]) -> None:
    """A record that is the document loses its id, which a final `/*` therefore leaves open."""
    addresses = [Addresses(layout, feed) for feed in feeds]
    parts = [(at, pointers.show(part)) for at in addresses for part in at.id]
    for at, pointer in parts:
        paths = list(labels.paths_at(pointer)) if pointer else []
        covers = [labels.secrecy.cover(Place(path)) for path in paths]
        patterns = (pattern for cover in covers for pattern in cover.any_value)
        if any(not (at.is_document and pattern.endswith("/*")) for pattern in patterns):
            raise UsageError(
                f"the id at {pointer} is one of secret_fields, and the report cannot hide ids;"
                " take the id from elsewhere, or narrow the pattern"
            )
        for path in paths or [pointer]:
            if labels.secrecy.cover(Place(path)).names:
                raise UsageError(
                    f"the id at {pointer} is named like a secret, and the report cannot hide ids;"
                    f" take the id from elsewhere, or if it is none, give not_secret: [{path}]"
                )


def pins_of(rules: Rules, secrecy: Secrecy) -> dict[str, str]:
    """Returns a manifest's `pins`. A checksum would help to guess a secret, so that gets none."""

    @cache
    def is_open(path: str, type_: str | None, value: str | None) -> bool:
        if type_ not in ("string", "number"):
            return True
        is_variable = re.search(MAY_BE_A_VARIABLE, path) and not secrecy.shows(path)
        return not (is_variable or secrecy.hides(Place(path), value if type_ == "string" else None))

    return {
        f"{prefix}waivers[{index}]": " ".join(
            pin_of(path, *leaf) for path, leaf in waiver.pins() if is_open(path, *leaf)
        )
        for prefix, policy in rules.policies()
        for index, waiver in enumerate(policy.waivers)
        if waiver.is_pinned
    }


def suspect_patterns(rules: Rules, secrets: Secrets, effects: Effects) -> set[str]:
    """Returns the patterns that have met a secret, and the idle wildcards that might have."""
    wildcards = (
        pattern
        for _, policy in rules.policies()
        for pattern in policy.path_patterns()
        if not literal_path(pattern)
    )
    idle = set(wildcards) - effects.rules(Outcome.MATCHED_PATH) if secrets.fields else set()
    return effects.rules(Outcome.MATCHED_SECRET) | idle


@dataclass(frozen=True)
class CheckedJob:
    job: Job
    started: datetime
    run_date: date
    report: Location
    rules: Rules
    own_rules: Rules
    """Without the preset's, of which no warning speaks."""
    label_names: frozenset[str]
    """Those from flags and templates. An inventory has more."""
    own: OwnFiles
    secrets: Secrets
    labels: LabelSecrecy
    feeds: dict[Feed, FeedFiles]
    inventory: FeedFiles | None
    layers: list[Listing]
    peers: Peers | None

    @property
    def files(self) -> dict[Feed, list[InputFile]]:
        return {feed: found.files for feed, found in self.feeds.items()}

    @property
    def weight(self) -> int:
        return sum(file.weight for files in self.files.values() for file in files)

    @property
    def has_streams(self) -> bool:
        """Their size may not be known, so `weight` is then only the least."""
        return any(not file.format.is_file for files in self.files.values() for file in files)

    def save_standard_input(self, scratch: Location) -> None:
        for files in self.files.values():
            files[:] = (saved(file, scratch / "stdin") if file.is_piped else file for file in files)

    def require_labels(self, defined: Collection[str]) -> None:
        require_labels(self.rules, defined, "the set of rules")
        require_defined([layer.template for layer in self.layers], self.peers, defined)


def preflight(job: Job) -> CheckedJob:
    started, run_date = datetime.now(UTC), plain_date(job.run_date)
    job = replace(job, layout=dated(job.layout, run_date))
    inputs, peers = checked_feeds(job), peers_of(job)
    if inputs.keys() == {"observed"}:
        # A target is then shaped as the observed document is, and loses only what that does.
        job = replace(job, layout=replace(job.layout, target_at=job.layout.observed_at))
    layout = job.layout
    report = require_whole_report(Location.of(job.out))
    given = {
        feed: [template_in(path, run_date) or path for path in paths]
        for feed, paths in inputs.items()
    }
    in_inputs = (one for paths in given.values() for one in paths if isinstance(one, Template))
    label_names = frozenset(layout.labels).union(*(template.labels for template in in_inputs))
    # An inventory's labels are known, and the rules held to them, once it has been read.
    rules = own_rules = load_rules(job.rules, label_names if job.inventory is None else None)
    if layout.preset:
        rules = laid_over([load_rules(rules_file(layout.preset), None), own_rules])
    if peers:
        _require_no_order(rules)
    report.require_bucket()
    require_same_fleet(report, job.name)
    secrets = secrets_of_run(rules, report)
    labels = LabelSecrecy(secrets, vars(layout), has_feeds="pairs" not in inputs)
    require_open_ids(labels, layout, inputs)
    settings = [*rules_files(job.rules), *map(Location.of, filter(None, [job.file, job.inventory]))]
    own = OwnFiles(report.real_path(), frozenset(file.real_path() for file in settings))
    templates = [Template.of(given, run_date) for given in listed(job.layers)]
    if job.inventory is None:
        require_defined(templates, peers, label_names)
    layers = list_layers(templates, labels.hides, own.hold)
    # What a template names is no input, and an input is no part of a layer's folder.
    named = (file for layer in layers for file in layer.files if file.stem is not None)
    not_input = own._replace(
        settings=own.settings.union(file.location.real_path() for file in named)
    )
    feeds = {
        feed: find_files(paths, reading_of(layout, feed), not_input)
        for feed, paths in given.items()
    }
    read = {file.location.path for found in feeds.values() for file in found.files if layers}
    for layer in layers:
        layer.files[:] = [file for file in layer.files if file.location.path not in read]
        require_a_file(layer)
    _require_two_sides(layout, inputs, feeds)
    inventory = None if job.inventory is None else _find_inventory(job.inventory, own)
    return CheckedJob(
        job=job,
        started=started,
        run_date=run_date,
        report=report,
        rules=rules,
        own_rules=own_rules,
        label_names=label_names,
        own=own,
        secrets=secrets,
        labels=labels,
        feeds=feeds,
        inventory=inventory,
        layers=layers,
        peers=peers,
    )


def require_likely_date(job: Job) -> None:
    """A date far ahead would stay the report's newest, and hide every real night after it."""
    day, now = plain_date(job.run_date), today()
    if not job.dry_run and (day.year - 1, day.month, day.day) > (now.year, now.month, now.day):
        raise UsageError(
            f"--run-date {day} is more than a year ahead; mend the date, or to see how the rules"
            " would judge then, add --dry-run"
        )


def _require_no_order(rules: Rules) -> None:
    for entry in (one for _, policy in rules.policies() for one in policy.arrays if one.ordered):
        raise UsageError(
            f"ordered: true at {entry.field} needs a target array, and peers agree on no order;"
            " take it out, or take out the whole entry so that the elements vote by position"
        )


def _require_two_sides(
    layout: Layout, inputs: Mapping[Feed, Sequence[Input]], feeds: Mapping[Feed, FeedFiles]
) -> None:
    """A side always agrees with itself, so every device would conform."""
    if "pairs" in feeds and has_manifests(layout):
        raise UsageError(
            f"under --preset {layout.preset} a record is one side; give the manifests as --target,"
            " and what kubectl get prints as --observed"
        )
    if "pairs" in feeds:
        target, observed = Addresses(layout, "pairs").sides.values()
        if target is not None and target == observed:
            raise UsageError(
                f"both sides are read at {pointers.show(target)!r}, so nothing could deviate;"
                " point --target-at and --observed-at at the two documents of a record"
            )
    # A preset takes two sides out of one record, and a key may name another device of one file.
    elif (
        "target" in feeds
        and layout.target_at == layout.observed_at
        and (not layout.preset or layout.target_at is not None or has_manifests(layout))
        and layout.target_key is None
        and layout.target_id_at in (None, layout.id_at or "/doc_id")
        and (shared := _shared_input(inputs, feeds))
    ):
        raise UsageError(
            f"--target and --observed both read {shared} at the same place, so nothing could"
            " deviate; give each its own files, or point --target-at and --observed-at at the two"
            " documents of a record"
        )


def _shared_input(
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
        or len((found := find_files([os.fspath(given)], Reading(FORMATS["csv"]), own)).files) > 1
    ):
        raise UsageError(f"--inventory takes one file, and {Location.of(given)} is several")
    return found


def newest_manifest(report: Location) -> Manifest | None:
    """A damaged one is passed over."""
    for day in reversed(folder_dates(report)):
        with suppress(DamagedDateError):
            if manifest := read_manifest(report, day):
                return manifest
    return None


def require_same_fleet(report: Location, name: str | None) -> None:
    """One fleet's night would replace another's."""
    manifest = newest_manifest(report)
    if manifest and manifest.name not in (None, name):
        given = f"is named {name!r}" if name else "has no name"
        raise UsageError(
            f"the report {report} is that of the fleet {manifest.name!r}, and this run"
            f" {given}; give another --out, or if the fleet is the same, its --name"
        )
