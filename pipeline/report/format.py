"""A report's folders and manifest: what its writer and its readers have to agree on."""

import os
import re
import zlib
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, date, datetime
from typing import Any

import msgspec

from pipeline.report.tables import MASK, TABLES
from pipeline.support.errors import UsageError
from pipeline.support.storage import Location

_FORMAT_VERSION = 1
MANIFEST = "manifest.json"
RUNS = ".runs"
"""The folder of the runs in progress, and on a disk also of the published ones."""
HISTORY = "_history"
"""The folder of the history's states. Spark, Hive and Arrow skip a name that starts with `_`."""

WAIVER_NOTICE_DAYS = 7
"""How many days before its end a waiver is pointed out."""

MAX_OWN_ARRAYS = 1000
"""If records bring more entries of `arrays` than this, the manifest lists none."""

NEAR_LIMIT = 0.8 * (1 - 1e-12)
"""The share of its allowance from which a leaf is near its limit, less room for rounding."""

_DATE_FOLDER = re.compile(r"run_date=([0-9]{4}-[0-9]{2}-[0-9]{2})")


class ManifestCounts(msgspec.Struct, frozen=True):
    """A run's counts. One that the first release did not write has to default to None."""

    records: int
    documents: int
    conforming: int
    rejects: int
    deviations: int
    in_tolerance: int
    out_of_tolerance: int
    missing_in_observed: int
    unexpected_in_observed: int
    type_mismatch: int
    silent: int | None = None
    waived: int | None = None
    nonconforming: int | None = None
    superseded: int | None = None
    seen: int | None = None
    untargeted: int | None = None


class Secrets(msgspec.Struct, frozen=True):
    """What a run kept out of the report, beside what is secret by default."""

    fields: dict[str, list[dict[str, list[str]]]] = {}
    """The patterns of `secret_fields`. Before 0.11 each held only under the `when`s beside it."""
    not_secret: list[str] | None = None
    """None on a date from before 0.11, when nothing was secret by default."""
    arrays: list[str] | None = None
    """The patterns of the arrays whose elements have names, which `fields` may spell."""
    labels: list[str] = []
    """The labels that were masked in some document."""
    key_rewrites: list[tuple[str, str]] = []
    """Each rewrite's `match` and `to`. Labels and older dates have keys that are not rewritten."""

    @classmethod
    def of(
        cls,
        fields: Iterable[str],
        not_secret: Iterable[str],
        arrays: Iterable[str] = (),
        key_rewrites: Iterable[tuple[str, str]] = (),
    ) -> "Secrets":
        """Sorts the patterns and drops duplicates, so that the same secrets compare equal."""
        patterns = sorted(set(fields))
        named = sorted(set(arrays)) if patterns else []
        return cls(
            fields={pattern: [{}] for pattern in patterns},
            not_secret=sorted(set(not_secret)),
            arrays=named,
            key_rewrites=list(dict.fromkeys(key_rewrites)),
        )


class NamedArray(msgspec.Struct, frozen=True):
    """An array whose elements are named in paths: by the members in `key`, or else by value."""

    field: str
    key: str | list[str] | None = None

    @property
    def members(self) -> list[str]:
        return [self.key] if isinstance(self.key, str) else self.key or []


class _StoredArray(NamedArray, frozen=True):
    unordered: bool = False


class StoredWaiver(msgspec.Struct, frozen=True):
    reason: str
    start: date | None = msgspec.field(default=None, name="from")
    until: date | None = None
    fields: tuple[str, ...] | None = None
    ids: list[str] | None = None
    when: dict[str, list[str]] | None = None


class _StoredLayer(msgspec.Struct, frozen=True):
    template: str


class _StoredExpectation(msgspec.Struct, frozen=True):
    field: str


class StoredRules(msgspec.Struct, frozen=True):
    """The options that readers need from a manifest, so that they need not import `rules`."""

    waivers: list[StoredWaiver] = []
    arrays: list[_StoredArray] = []
    expect: list[_StoredExpectation] = []
    ignore_fields: list[str] = []
    critical_fields: list[str] = []
    when: dict[str, list[str]] = {}
    overrides: "list[StoredRules]" = []


class StoredPeers(msgspec.Struct, frozen=True, omit_defaults=True):
    by: list[str]
    agreement: float
    remembered: date | None = None
    """The earlier date whose targets the run read."""


class ReplacedRun(msgspec.Struct, frozen=True):
    run_id: str
    started_at: datetime | None


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    """A date's `manifest.json`. A member that an earlier release did not write needs a default."""

    format_version: int = _FORMAT_VERSION
    tool_version: str
    name: str | None = None
    run_id: str
    run_date: date | None = None
    started_at: datetime | None = None
    replaces: list[ReplacedRun] = []
    """The earlier runs of this date, oldest first."""
    inputs: list[dict[str, Any]] = []
    layout: dict[str, Any] = {}
    layers: msgspec.Raw = msgspec.Raw(b"null")
    """Each template with its files and their SHA-256. They may be many, so stay unparsed."""
    peers: StoredPeers | None = None
    only_deviations: bool
    numbered_ids: bool | None = None
    """Whether the records had no ids, in which case the date is compared with no other."""
    rules: msgspec.Raw = msgspec.Raw(b"{}")
    """The rules may have 10,000 entries, so they stay unparsed until they are needed."""
    rules_hash: str
    pins: msgspec.Raw = msgspec.Raw(b"{}")
    """For the origin of each pinned waiver: the checksums of its values, space-separated."""
    secrets: Secrets = Secrets()
    own_arrays: list[NamedArray] | None = None
    """The records' own entries of `arrays` that named elements. None if they are not known."""
    counts: ManifestCounts
    rejects_by_reason: dict[str, int] = {}
    feeds: dict[str, dict[str, int]] = {}
    inventory: dict[str, Any] | None = None
    warnings: list[str]
    timings: dict[str, float] = {}
    files: list[str]

    @property
    def has_target_sources(self) -> bool:
        return self.peers is not None or self.layers != msgspec.Raw(b"null")

    def rules_and_overrides(self) -> list[StoredRules]:
        """Returns the options of the rules file, and then those of each override."""
        rules = msgspec.json.decode(self.rules, type=StoredRules)
        return [rules, *rules.overrides]

    def named_arrays(self) -> list[NamedArray]:
        """Returns the entries, of the rules and the records, that give elements their names."""
        entries = (entry for rules in self.rules_and_overrides() for entry in rules.arrays)
        return [
            *(entry for entry in entries if entry.key is not None or entry.unordered),
            *(self.own_arrays or ()),
        ]

    def waivers(self) -> list[tuple[str, StoredWaiver, dict[str, list[str]]]]:
        """Returns the origin (as in `waiver_place`), the waiver and its override's `when`."""
        return [
            (f"{f'overrides[{layer - 1}].' if layer else ''}waivers[{index}]", waiver, rules.when)
            for layer, rules in enumerate(self.rules_and_overrides())
            for index, waiver in enumerate(rules.waivers)
        ]

    def pins_by_origin(self) -> dict[str, list[str]]:
        pins = msgspec.json.decode(self.pins, type=dict[str, str])
        return {origin: text.split() for origin, text in pins.items()}

    def layer_labels(self) -> list[str]:
        """Returns the labels in the layers' templates: `site` for `{site}`, none for `{{site}}`."""
        layers = msgspec.json.decode(self.layers, type=list[_StoredLayer] | None) or ()
        found = (re.findall(r"\{\{|\{([^{}/]+)\}", layer.template) for layer in layers)
        return [name.strip() for names in found for name in names if name]

    def to_json(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self)) + b"\n"


class _Versioned(msgspec.Struct):
    format_version: int


class DamagedDateError(UsageError):
    """One date of a report cannot be read."""

    def __init__(self, run_date: date, message: str) -> None:
        super().__init__(message)
        self.run_date = run_date

    @classmethod
    def of(cls, report: Location, run_date: date, reason: str) -> "DamagedDateError":
        advice = f"run that date again, or restore or remove {date_folder(report, run_date)}"
        return cls(run_date, f"the run of {run_date} in {report} is damaged: {reason}; {advice}")


def pin_checksum(path: str, type_: str | None, value: str | None) -> str:
    """Returns a checksum by which the history knows a value that a waiver is pinned to.

    >>> pin_checksum("/c", "number", "95") == pin_checksum("/c", "number", "9.50e1")
    True
    """
    normalized = float(value) if type_ == "number" and value and value != MASK else value
    return f"{zlib.crc32(ascii((path, type_, normalized)).encode()):08x}"


def today() -> date:
    return datetime.now(UTC).date()


def date_or_today(given: date | None) -> date:
    """Returns the given date, or today for None. A `datetime` loses its time."""
    if not isinstance(given, date | None):
        raise UsageError("run_date has to be a datetime.date, such as date(2026, 3, 1)")
    return date.fromordinal((given or today()).toordinal())


def date_folder(report: Location, run_date: date) -> Location:
    return report / f"run_date={run_date.isoformat()}"


def refuse_date_folder(report: Location) -> Location:
    if _DATE_FOLDER.fullmatch(report.path.rstrip("/").rpartition("/")[2]):
        raise UsageError(f"{report} is one date of a report; give the folder above it")
    return report


def folder_dates(report: Location) -> list[date]:
    """Returns the dates that have a folder, published or not, oldest first."""
    dates = []
    for match in filter(None, map(_DATE_FOLDER.fullmatch, report.names())):
        with suppress(ValueError):
            dates.append(date.fromisoformat(match[1]))
    return dates


def require_report(report: Location) -> Location:
    if not refuse_date_folder(report).is_dir():
        raise UsageError(f"there is no report at {report}")
    return report


def published_dates(report: Location) -> list[date]:
    return [day for day in folder_dates(require_report(report)) if is_published(report, day)]


def is_published(report: Location, run_date: date) -> bool:
    """In a bucket, the manifest publishes a date. On a disk, a date without one is damaged."""
    folder = date_folder(report, run_date)
    names = folder.names()
    if MANIFEST in names or not report.is_local:
        return MANIFEST in names
    return os.path.islink(folder.path) or any(table.name in names for table in TABLES)


def read_manifest(report: Location, run_date: date) -> Manifest | None:
    """Returns a date's manifest, or None. Raises `DamagedDateError` if it cannot be parsed."""
    text = read_manifest_bytes(report, run_date)
    return None if text is None else parse_manifest(text, report, run_date)


def read_manifest_bytes(report: Location, run_date: date) -> bytes | None:
    try:
        return (date_folder(report, run_date) / MANIFEST).read()
    except (FileNotFoundError, NotADirectoryError):
        return None


def parse_manifest(text: bytes, report: Location, run_date: date) -> Manifest:
    try:
        if msgspec.json.decode(text, type=_Versioned).format_version > _FORMAT_VERSION:
            location = date_folder(report, run_date) / MANIFEST
            too_new = f"{location} was written by a newer twindiff; upgrade to read it"
            raise DamagedDateError(run_date, too_new)
        return msgspec.json.decode(text, type=Manifest)
    except ValueError:
        raise DamagedDateError.of(report, run_date, f"{MANIFEST} cannot be read") from None
