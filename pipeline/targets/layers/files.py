"""The files of each layer, and the names by which devices pick them.

Reads the layers' files, each once, and stores them as JSON for the shards.
"""

import hashlib
import re
import tomllib
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import date, time
from posixpath import splitext
from typing import NamedTuple
from unicodedata import normalize

import pyarrow as pa
from msgspec import Raw

from pipeline.read.files.formats.yaml import Yaml
from pipeline.read.files.units import TOO_LARGE
from pipeline.read.files.walk import YAML, FoundFile, Template, below
from pipeline.read.layout import Layout
from pipeline.read.outcomes import FeedTally
from pipeline.read.pairing.batch import write_batches
from pipeline.read.records import raw
from pipeline.read.records.addresses import Addresses
from pipeline.report.tables import MASK
from pipeline.support.errors import RecordError, TransientError, UsageError
from pipeline.support.storage import REQUESTS_AT_ONCE, FileInfo, Location, redact
from pipeline.support.workers import Workers
from pipeline.syntax.json_text import encode
from pipeline.syntax.values import MAX_DEPTH, MAX_RECORD_BYTES
from pipeline.targets.layers.merging import is_too_deep

MOST_FILES = 200_000
"""Each is listed in the manifest, which every reader of the report opens."""

_OF_LAYERS = re.compile(r"(?i)(\.(json|ya?ml|toml))?")
"""The extensions of a folder's files that count. Ansible's `vars` and `vault` have none."""


class LayerFile(NamedTuple):
    location: Location
    shown: str
    """Its path, less the value of any label that is secret."""
    info: FileInfo
    stem: str | None
    """What `Template.stem_for` gives for its devices, if its own name fits."""
    folders: list[str]
    """The same for the folders in which it lies."""
    depth: int
    """How far below the outermost of those."""


class Listing(NamedTuple):
    template: Template
    files: list[LayerFile]
    near_misses: list[str]
    """The files that would fit but for their extension, as `web.json` does `{role}.yaml`."""


def list_layers(
    templates: Sequence[Template],
    is_secret: Callable[[str], bool],
    is_left_out: Callable[[str], bool],
) -> list[Listing]:
    """A file in a folder goes to the template that names it best.

    So beside `{site}/{role}.yaml`, the layer `{site}.yaml` does not take all the roles' files.
    """
    listings = [_listing(template, is_secret, is_left_out) for template in templates]
    least: dict[str, int] = {}
    for file in (file for listing in listings for file in listing.files):
        least[file.location.path] = min(least.get(file.location.path, file.depth), file.depth)
    for listing in listings:
        files = (
            file if file.depth == least[file.location.path] else file._replace(folders=[])
            for file in listing.files
        )
        listing.files[:] = [file for file in files if file.stem is not None or file.folders]
    return listings


@contextmanager
def unchanged(listings: Sequence[Listing], is_left_out: Callable[[str], bool]) -> Iterator[None]:
    """Fails if a file changes before the block ends: the layers may be of two checkouts then."""
    try:
        yield
    finally:
        for template, files, _ in listings:
            now = {found.location.path: found.entry for found in _found(template, is_left_out)}
            for file in (file for file in files if now.get(file.location.path) != file.info):
                raise TransientError(
                    f"the layer {file.shown} was changed or replaced while the layers were read"
                ) from None


def _listing(
    template: Template, is_secret: Callable[[str], bool], is_left_out: Callable[[str], bool]
) -> Listing:
    listing, secrets = Listing(template, [], []), set(filter(is_secret, template.labels))

    def shown(name: str, stem: str) -> str:
        if not secrets:
            return template.path_of(name)
        values = (template.values_in(stem) or {}) | dict.fromkeys(secrets, MASK)
        return template.path_of(template.stem_for(values) + normalize("NFC", name)[len(stem) :])

    for location, name, info, *_ in _found(template, is_left_out):
        stem, (bare, extension) = template.stem_of(name), splitext(normalize("NFC", name))
        is_a_layer = _OF_LAYERS.fullmatch(extension) and not name.endswith("~")
        takes_folders = is_a_layer and template.extension.lower() in YAML
        folders = template.folders_of(name) if takes_folders else []
        if stem is not None or folders:
            depth = name.count("/") - folders[-1].count("/") if folders else 0
            path = shown(name, folders[0] if stem is None else stem)
            listing.files.append(LayerFile(location, path, info, stem, folders, depth))
        elif is_a_layer and template.values_in(bare) is not None:
            if info.version is None:
                raise TransientError(f"the layer {shown(name, bare)} is a link to nothing")
            listing.near_misses.append(shown(name, bare))
        elif info.version is None and not extension:
            raise TransientError(f"the layer {template.shown} leads through a link to nothing")
    return listing


def _found(template: Template, is_left_out: Callable[[str], bool]) -> list[FoundFile]:
    if template.names:
        found = template.files(is_left_out, every_name=True)
        return [file for file in found if not file.is_hidden]
    # One file is not listed, as it may lie on the web, or in a bucket that only lets it be read.
    (stem,), found = template.texts, []
    for name in (stem + extension for extension in template.extensions):
        if (info := (file := template.folder / name).entry()) and not info.is_folder:
            found.append(FoundFile(file, name, info, file.real_path()))
    if template.extension.lower() in YAML:
        inside = below(template.folder / stem, "", is_left_out, every_name=True)
        found += [one._replace(name=f"{stem}/{one.name}") for one in inside if not one.is_hidden]
    return found


def require_a_file(listing: Listing) -> None:
    """A template with names may fit none."""
    if (template := listing.template).names or listing.files:
        return
    file = template.folder / (name := template.texts[0] + template.extension)
    file = replace(file, shown=template.path_of(name))
    if file.is_dir():
        raise UsageError(
            f"the layer {file} is a folder; name its files, as with {file / '{role}.yaml'}"
        )
    file.require_bucket()
    hint = "; a layer takes {LABEL} or {id}, and no glob" if "*" in name else ""
    raise TransientError(f"the layer {file} is not there{hint}")


MOST_BYTES = 256 << 20
"""Every worker holds all the layers."""
STORED = pa.schema(
    {
        "template": pa.int32(),
        "stem": pa.string(),
        "folders": pa.list_(pa.string()),
        "shown": pa.string(),
        "json": pa.large_binary(),
        "fault": pa.string(),
    }
)
"""A folder may hold anything, so a `fault` of a file in one counts only if a device picks it."""

_FILES_A_TASK = 500
_NOT_FINITE = {"inf": "Infinity", "-inf": "-Infinity", "nan": "NaN", "-nan": "NaN"}


class ReadLayers(NamedTuple):
    digests: list[str]
    """The SHA-256 of each file, in the order of the listings."""
    tally: FeedTally
    """What was noticed in their YAML."""


@dataclass(frozen=True)
class _Task:
    template: int
    files: Sequence[LayerFile]
    layout: Layout


def read_layers(
    listings: Sequence[Listing],
    is_left_out: Callable[[str], bool],
    layout: Layout,
    out: Location,
    workers: Workers,
) -> ReadLayers | None:
    """Writes a row of `STORED` for each file. Returns None for a run with no layers."""
    if not listings:
        return None
    files = [file for listing in listings for file in listing.files]
    size = sum(min(file.info.size or 0, MAX_RECORD_BYTES) for file in files)
    if len(files) > MOST_FILES or size > MOST_BYTES:
        raise UsageError(
            f"the layers are over {MOST_FILES:,} files or {MOST_BYTES >> 20} MiB; give the"
            " devices' own files as --target, which is the last layer"
        )
    tasks = [
        _Task(number, listing.files[start : start + _FILES_A_TASK], layout)
        for number, listing in enumerate(listings)
        for start in range(0, len(listing.files), _FILES_A_TASK)
    ]
    batches, digests, tally = [pa.RecordBatch.from_pylist([], STORED)], [], FeedTally()
    with unchanged(listings, is_left_out):
        results = workers.map("reading the layers", _read, tasks)
    for batch, read in results:
        batches.append(batch)
        digests += read.digests
        tally += read.tally
    write_batches(out, iter(batches))
    return ReadLayers(digests, tally)


def _read(task: _Task) -> tuple[pa.RecordBatch, ReadLayers]:
    read, rows = ReadLayers([], FeedTally()), []
    yaml, taken_out = (
        Yaml().for_run(task.layout, read.tally),
        Addresses(task.layout, "observed").taken_out,
    )
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
        is_local = task.files[0].location.is_local
        contents = list(map(_content, task.files) if is_local else pool.map(_content, task.files))
    for file, content in zip(task.files, contents, strict=True):
        document = message = None
        try:
            document = bytes(raw.without(_parsed(file, content, yaml), taken_out))
            if is_too_deep(document):
                raise RecordError("too_large", f"it is nested deeper than {MAX_DEPTH}")
        except RecordError as fault:
            cause = fault.message.replace("the record", "it").replace("a JSON object", "an object")
            message = f"cannot use the layer {file.shown}: {cause}"
            if file.stem is not None:
                raise UsageError(message) from None
        read.digests.append(hashlib.sha256(content).hexdigest())
        row = task.template, file.stem, file.folders, file.shown, document, message
        rows.append(dict(zip(STORED.names, row, strict=True)))
    return pa.RecordBatch.from_pylist(rows, STORED), read


def _content(file: LayerFile) -> bytes:
    if file.info.version is None:
        raise TransientError(f"the layer {file.shown} is a link to nothing")
    if file.info.size is None:
        raise UsageError(f"the layer {file.shown} is a pipe or a device; save it to a file first")
    try:
        with file.location.open(read_ahead=False) as stream:
            return stream.read(MAX_RECORD_BYTES + 1)
    except OSError as error:
        cause = error.strerror or type(error).__name__
        raise TransientError(redact(f"cannot read the layer {file.shown}: {cause}")) from None


def _parsed(file: LayerFile, content: bytes, yaml: Yaml) -> raw.Members:
    """A file whose name does not tell is YAML, as Ansible has it."""
    if len(content) > MAX_RECORD_BYTES:
        raise TOO_LARGE.bare()
    content = content.removeprefix(BOM_UTF8)
    extension = file.location.path.rpartition(".")[2].lower()
    if not content.strip():
        return {}
    if content.startswith(b"$ANSIBLE_VAULT"):
        cause = "it is encrypted; decrypt it, or start its name with a dot to leave it out"
        raise RecordError("invalid_record", cause)
    if extension == "json":
        return raw.parse_record(content)
    if extension == "toml":
        return raw.parse_record(_toml_as_json(content))
    return yaml.parse_layer(content, file.shown)


def _toml_as_json(content: bytes) -> bytes:
    try:
        return bytes(
            encode(_with_times_as_text(tomllib.loads(content.decode(), parse_float=_float)))
        )
    except UnicodeDecodeError as error:
        raise RecordError("invalid_json", "the file is not UTF-8", f"byte {error.start}") from None
    except ValueError as error:
        raise RecordError("invalid_json", f"the file is not TOML: {error}") from None
    except RecursionError:
        raise RecordError("too_large", f"it is nested deeper than {MAX_DEPTH}") from None


def _float(written: str) -> Raw:
    digits = written.replace("_", "").removeprefix("+")
    return Raw(_NOT_FINITE.get(digits, digits))


def _with_times_as_text(value: object) -> object:
    """They are spelled as those from Parquet are.

    >>> _with_times_as_text(tomllib.loads("at = [2026-03-01 12:00:00.50Z]"))
    {'at': ['2026-03-01T12:00:00.5Z']}
    """
    if isinstance(value, dict):
        return {key: _with_times_as_text(member) for key, member in value.items()}
    if isinstance(value, list):
        return list(map(_with_times_as_text, value))
    if isinstance(value, date | time):
        return re.sub(r"(\.[0-9]*?)0+(?![0-9])", r"\1", value.isoformat()).replace("+00:00", "Z")
    return value
