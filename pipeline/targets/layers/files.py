"""Lists the files of each layer, reads each file once, and stores them as JSON for the shards."""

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
from pipeline.read.files.walk import YAML_EXTENSIONS, FoundFile, Template, list_matching
from pipeline.read.layout import Layout
from pipeline.read.outcomes import FeedTally
from pipeline.read.pairing.batch import write_batches
from pipeline.read.records import raw
from pipeline.read.records.addresses import FeedPointers
from pipeline.report.tables import MASK
from pipeline.support.errors import RecordError, TransientError, UsageError
from pipeline.support.storage import MAX_PARALLEL_REQUESTS, FileInfo, Location, redact
from pipeline.support.workers import Workers
from pipeline.syntax.json_text import encode
from pipeline.syntax.values import MAX_DEPTH, MAX_RECORD_BYTES
from pipeline.targets.layers.merging import is_too_deep

_MAX_FILES = 200_000
"""Every file is listed in the manifest, which every reader of the report opens."""
_MAX_BYTES = 256 << 20
"""Every worker holds all the layers in memory."""
_FILES_PER_TASK = 500

_LAYER_EXTENSION = re.compile(r"(?i)(\.(json|ya?ml|toml))?")
"""The extensions that are read in a layer's folder. Ansible's `vars` and `vault` have none."""
_STORED_SCHEMA = pa.schema(
    {
        "template": pa.int32(),
        "stem": pa.string(),
        "folders": pa.list_(pa.string()),
        "shown": pa.string(),
        "json": pa.large_binary(),
        "error": pa.string(),
    }
)
"""One row is a file. A folder may hold anything, so `error` is raised only if a device uses it."""
_NOT_FINITE = {"inf": "Infinity", "-inf": "-Infinity", "nan": "NaN", "-nan": "NaN"}


class LayerFile(NamedTuple):
    location: Location
    shown: str
    """The path for messages and the report, with the values of secret labels masked."""
    info: FileInfo
    stem: str | None
    """The `Template.stem_for` of the devices that use the file, if its own name fits."""
    folders: list[str]
    """The stems of the enclosing folders that fit the template."""
    depth: int
    """How many levels the file lies below the outermost of `folders`."""


class LayerListing(NamedTuple):
    template: Template
    files: list[LayerFile]
    near_misses: list[str]
    """The files that would fit but for their extension, as `web.json` does `{role}.yaml`."""


def list_layers(
    templates: Sequence[Template],
    is_secret: Callable[[str], bool],
    is_left_out: Callable[[str], bool],
) -> list[LayerListing]:
    """Lists each template's files. A file in a folder goes to the template that fits it closest.

    So beside `{site}/{role}.yaml`, the layer `{site}.yaml` does not take all the roles' files.
    """
    listings = [_list_layer(template, is_secret, is_left_out) for template in templates]
    min_depth: dict[str, int] = {}
    for file in (file for listing in listings for file in listing.files):
        path = file.location.path
        min_depth[path] = min(min_depth.get(path, file.depth), file.depth)
    for listing in listings:
        files = (
            file if file.depth == min_depth[file.location.path] else file._replace(folders=[])
            for file in listing.files
        )
        listing.files[:] = [file for file in files if file.stem is not None or file.folders]
    return listings


def _list_layer(
    template: Template, is_secret: Callable[[str], bool], is_left_out: Callable[[str], bool]
) -> LayerListing:
    listing, secrets = LayerListing(template, [], []), set(filter(is_secret, template.labels))

    def masked_path(name: str, stem: str) -> str:
        if not secrets:
            return template.path_of(name)
        values = (template.values_in(stem) or {}) | dict.fromkeys(secrets, MASK)
        return template.path_of(template.stem_for(values) + normalize("NFC", name)[len(stem) :])

    for location, name, info, *_ in _find_files(template, is_left_out):
        stem, (bare, extension) = template.stem_of(name), splitext(normalize("NFC", name))
        is_a_layer = _LAYER_EXTENSION.fullmatch(extension) and not name.endswith("~")
        takes_folders = is_a_layer and template.extension.lower() in YAML_EXTENSIONS
        folders = template.folders_of(name) if takes_folders else []
        if stem is not None or folders:
            depth = name.count("/") - folders[-1].count("/") if folders else 0
            path = masked_path(name, folders[0] if stem is None else stem)
            listing.files.append(LayerFile(location, path, info, stem, folders, depth))
        elif is_a_layer and template.values_in(bare) is not None:
            if info.version is None:
                raise TransientError(f"the layer {masked_path(name, bare)} is a link to nothing")
            listing.near_misses.append(masked_path(name, bare))
        elif info.version is None and not extension:
            raise TransientError(f"the layer {template.shown} leads through a link to nothing")
    return listing


def _find_files(template: Template, is_left_out: Callable[[str], bool]) -> list[FoundFile]:
    if template.names:
        found = template.files(is_left_out, every_name=True)
        return [file for file in found if not file.is_hidden]
    # A fixed path is looked up, not listed: it may be on the web, or in a bucket that bars listing.
    (stem,), found = template.texts, []
    for name in (stem + extension for extension in template.extensions):
        if (info := (file := template.folder / name).entry()) and not info.is_folder:
            found.append(FoundFile(file, name, info, file.real_path()))
    if template.extension.lower() in YAML_EXTENSIONS:
        inside = list_matching(template.folder / stem, "", is_left_out, every_name=True)
        found += [one._replace(name=f"{stem}/{one.name}") for one in inside if not one.is_hidden]
    return found


def require_layer_exists(listing: LayerListing) -> None:
    """Refuses a fixed path that has no file. A template with `{names}` may match nothing."""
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


class LayerReadResult(NamedTuple):
    digests: list[str]
    """The SHA-256 of each file, in the order of the listings."""
    tally: FeedTally
    """What the YAML parser noticed, for warnings."""


@dataclass(frozen=True)
class _ReadTask:
    template: int
    files: Sequence[LayerFile]
    layout: Layout


def read_layers(
    listings: Sequence[LayerListing],
    is_left_out: Callable[[str], bool],
    layout: Layout,
    out: Location,
    workers: Workers,
) -> LayerReadResult | None:
    """Parses the files, and writes a row for each to `out`. Returns None if there are no layers."""
    if not listings:
        return None
    files = [file for listing in listings for file in listing.files]
    size = sum(min(file.info.size or 0, MAX_RECORD_BYTES) for file in files)
    if len(files) > _MAX_FILES or size > _MAX_BYTES:
        raise UsageError(
            f"the layers are over {_MAX_FILES:,} files or {_MAX_BYTES >> 20} MiB; give the"
            " devices' own files as --target, which is the last layer"
        )
    tasks = [
        _ReadTask(number, listing.files[start : start + _FILES_PER_TASK], layout)
        for number, listing in enumerate(listings)
        for start in range(0, len(listing.files), _FILES_PER_TASK)
    ]
    batches, digests, tally = [pa.RecordBatch.from_pylist([], _STORED_SCHEMA)], [], FeedTally()
    with _require_unchanged(listings, is_left_out):
        results = workers.map("reading the layers", _read_files, tasks)
    for batch, result in results:
        batches.append(batch)
        digests += result.digests
        tally += result.tally
    write_batches(out, iter(batches))
    return LayerReadResult(digests, tally)


@contextmanager
def _require_unchanged(
    listings: Sequence[LayerListing], is_left_out: Callable[[str], bool]
) -> Iterator[None]:
    """Fails if a file changes during the block, as the layers could then mix two checkouts."""
    try:
        yield
    finally:
        for template, files, _ in listings:
            now = {found.location.path: found.entry for found in _find_files(template, is_left_out)}
            for file in (file for file in files if now.get(file.location.path) != file.info):
                raise TransientError(
                    f"the layer {file.shown} was changed or replaced while the layers were read"
                ) from None


def _read_files(task: _ReadTask) -> tuple[pa.RecordBatch, LayerReadResult]:
    result, rows = LayerReadResult([], FeedTally()), []
    yaml = Yaml().for_run(task.layout, result.tally)
    taken_out = FeedPointers(task.layout, "observed").removed_fields
    with ThreadPoolExecutor(MAX_PARALLEL_REQUESTS) as pool:
        map_files = map if task.files[0].location.is_local else pool.map
        contents = list(map_files(_read_bytes, task.files))
    for file, content in zip(task.files, contents, strict=True):
        document = message = None
        try:
            document = bytes(raw.without(_parse_file(file, content, yaml), taken_out))
            if is_too_deep(document):
                raise RecordError("too_large", f"it is nested deeper than {MAX_DEPTH}")
        except RecordError as error:
            cause = error.message.replace("the record", "it").replace("a JSON object", "an object")
            message = f"cannot use the layer {file.shown}: {cause}"
            if file.stem is not None:
                raise UsageError(message) from None
        result.digests.append(hashlib.sha256(content).hexdigest())
        row = task.template, file.stem, file.folders, file.shown, document, message
        rows.append(dict(zip(_STORED_SCHEMA.names, row, strict=True)))
    return pa.RecordBatch.from_pylist(rows, _STORED_SCHEMA), result


def _read_bytes(file: LayerFile) -> bytes:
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


def _parse_file(file: LayerFile, content: bytes, yaml: Yaml) -> raw.Members:
    """Parses by the extension. An unknown extension means YAML, as it does in Ansible."""
    if len(content) > MAX_RECORD_BYTES:
        raise TOO_LARGE.without_traceback()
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
        document = tomllib.loads(content.decode(), parse_float=_float_as_json)
        return bytes(encode(_with_times_as_text(document)))
    except UnicodeDecodeError as error:
        raise RecordError("invalid_json", "the file is not UTF-8", f"byte {error.start}") from None
    except ValueError as error:
        raise RecordError("invalid_json", f"the file is not TOML: {error}") from None
    except RecursionError:
        raise RecordError("too_large", f"it is nested deeper than {MAX_DEPTH}") from None


def _float_as_json(written: str) -> Raw:
    digits = written.replace("_", "").removeprefix("+")
    return Raw(_NOT_FINITE.get(digits, digits))


def _with_times_as_text(value: object) -> object:
    """Turns TOML's dates and times into text, spelled like those read from Parquet.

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
