"""Decides which files behind a feed's INPUTs are read, and with which format and compression."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import date
from typing import NamedTuple
from urllib.parse import unquote

from pipeline.read.files.formats import DEFAULT_FORMAT, FORMATS
from pipeline.read.files.openers import open_delta_table, open_python_object, open_standard_input
from pipeline.read.files.units import Format, InputFile
from pipeline.read.files.walk import ID_NAME, FoundFile, Template, walk
from pipeline.read.layout import Feed, Layout, has_ids_from_path
from pipeline.read.options import STANDARD_INPUT, Input
from pipeline.read.records.presets import has_manifests
from pipeline.report.format import HISTORY, RUNS
from pipeline.support.errors import INIT_ADVICE, TransientError, UsageError
from pipeline.support.storage import MAX_PARALLEL_REQUESTS, Location, escape_file_name

_FORMAT_OF_EXTENSION = {end: format_ for format_ in FORMATS.values() for end in format_.extensions}
_CODECS = {"gz": "gzip", "gzip": "gzip", "zst": "zstd", "zstd": "zstd"}
_FILE_NAME = re.compile(
    rf"(?:.*/)?(?P<stem>.*?)(?:\.(?P<extension>[^./]*?))??(?:\.(?P<codec>{'|'.join(_CODECS)}))?",
    re.IGNORECASE | re.DOTALL,
)
_NEVER_RECORDS = re.compile(r"md|rst|html|pdf|xlsx|zip|toml|py|sh|prom|crc|md5|sha256|metadata")
"""The extensions of files that never hold records, so that `--format` does not apply to them."""
_UNFINISHED = re.compile(
    r"(.*/)?[^_./][^/]*\.(part|partial|tmp|crdownload)", re.IGNORECASE | re.DOTALL
)
_AZURE_EXPORT = ("devices", "txt")
_MAX_NAMES_SHOWN = 5


class FileOptions(NamedTuple):
    """The options that decide which of a feed's files are read, and how."""

    format: Format | None = None
    by_path: bool = False
    """Whether each file is one record, with its path for an id."""
    has_manifests: bool = False


def file_options_of(layout: Layout, feed: Feed) -> FileOptions:
    if layout.format not in (None, *FORMATS):
        raise UsageError(f"--format is one of {', '.join(FORMATS)}")
    format_ = FORMATS[layout.format] if layout.format else None
    return FileOptions(format_, has_ids_from_path(layout, feed), has_manifests(layout))


class OwnFiles(NamedTuple):
    """The real paths of the run's report and settings files, which may lie in an input folder."""

    report: str
    settings: frozenset[str]

    def in_report(self, path: str) -> bool:
        parts = ("run_date=", f"{RUNS}/", f"{HISTORY}/")
        return f"{path}/".startswith(tuple(f"{self.report}/{part}" for part in parts))

    def includes(self, path: str) -> bool:
        return path in self.settings or self.in_report(path)


@dataclass
class FeedFiles:
    own: OwnFiles
    given: list[str] = field(default_factory=list)
    """The inputs, as messages and the manifest show them."""
    walked: list[str | Template] = field(default_factory=list)
    """The inputs that are files, folders of files, globs or templates."""
    files: list[InputFile] = field(default_factory=list)
    """The files to read, in the order of the inputs."""
    hidden: list[str] = field(default_factory=list)
    """Files and folders that may hold records, but were skipped for a leading `_` or `.`."""
    other_extension: list[str] = field(default_factory=list)
    may_need_format: bool = False
    """Whether `--format` would make some of the files in `other_extension` readable."""


def parse_template(given: Input, run_date: date) -> Template | None:
    """Returns the input as a template, if it has names in braces and is not an existing path."""
    if not isinstance(given, str | os.PathLike) or "{" not in os.fspath(given):
        return None
    template = Template.of(os.fspath(given), run_date)
    return template if template.names and not Location.of(given).entry() else None


def find_files(
    inputs: Sequence[Input | Template], options: FileOptions, own: OwnFiles
) -> FeedFiles:
    feed = FeedFiles(own)
    by_real_path: dict[str, InputFile] = {}
    for number, given in enumerate(inputs, start=1):
        for real_path, file in _files_of(given, number, options, feed).items():
            by_real_path.setdefault(real_path, file)
    _refuse_lake_tables(
        Location.of(real_path) if file.location.is_local else file.location
        for real_path, file in by_real_path.items()
        if file.is_listed and not file.format.is_text
    )
    uses = Counter(file.name for file in by_real_path.values())
    feed.files = [
        replace(file, name=file.location.shown) if uses[file.name] > 1 else file
        for file in by_real_path.values()
    ]
    return feed


def _files_of(
    given: Input | Template, number: int, options: FileOptions, feed: FeedFiles
) -> dict[str, InputFile]:
    if isinstance(given, Template):
        return _readable_files(given, given.shown, options, feed)
    if not isinstance(given, str | os.PathLike):
        file = open_python_object(given, number)
    elif given == STANDARD_INPUT:
        file = open_standard_input(options.format)
    elif table := open_delta_table(Location.of(given)):
        file = table
    else:
        return _readable_files(os.fspath(given), Location.of(given).shown, options, feed)
    if options.by_path:
        raise UsageError(f"--id-from-path needs files, and {file.location} has none to go by")
    feed.given.append(file.location.shown)
    return {file.location.path: file}


def _readable_files(
    given: str | Template, shown: str, options: FileOptions, feed: FeedFiles
) -> dict[str, InputFile]:
    """Returns the files of one INPUT by their real paths, and notes the others in `feed`."""
    feed.given.append(shown)
    feed.walked.append(given)
    location = Location.of(given) if isinstance(given, str) else given.folder
    if feed.own.in_report(location.real_path()):
        raise UsageError(f"the input {shown} is a part of the report that this run writes")
    readable: dict[str, InputFile] = {}
    skipped: list[str] = []
    for found in _walk(given, feed.own):
        if _is_unfinished(found):
            raise TransientError(
                f"{found.location} looks like a file that is still being written; run again once"
                " the export is finished, or remove a leftover, or start its name with _"
            )
        if found.is_hidden:
            if _may_hold_records(found):
                feed.hidden.append(found.location.shown)
                skipped.append(found.name)
        elif file := to_input_file(found, options):
            file = file if isinstance(given, str) else _with_template_values(file, given)
            readable.setdefault(found.real_path, file)
        else:
            feed.other_extension.append(found.location.shown)
            feed.may_need_format |= may_need_format(found)
            skipped.append(found.name)
    if not readable:
        is_a_folder = isinstance(given, str) and location.is_dir()
        raise _nothing_to_read(shown, skipped, is_a_folder=is_a_folder)
    return readable


def _nothing_to_read(
    shown: str, skipped: list[str], *, is_a_folder: bool
) -> TransientError | UsageError:
    """Returns the error for an input with no readable file. An empty one may be a late export."""
    if skipped:
        names = ", ".join(map(escape_file_name, skipped[:_MAX_NAMES_SHOWN]))
        return UsageError(
            f"{shown} holds no file that can be read, only such as {names}. Names that start with"
            " _ or . are passed over, and other files than JSON and Parquet need --format or"
            f" --id-from-path; {INIT_ADVICE}"
        )
    return TransientError(
        f"{shown} holds no files yet" if is_a_folder else f"no file matches {shown}"
    )


def _walk(given: str | Template, own: OwnFiles) -> list[FoundFile]:
    if isinstance(given, str):
        return walk(given, own.includes)
    matching = []
    for found in given.files(own.includes, every_name=False):
        is_named = given.stem_of(found.name) is not None
        # A link to nothing may stand for a folder, as a hidden name may.
        is_unknown = (found.is_hidden and found.entry.is_folder) or found.entry.version is None
        if is_named or is_unknown or _template_values(given, found.name):
            matching.append(found._replace(is_named=is_named))
    return matching


def _with_template_values(file: InputFile, template: Template) -> InputFile:
    values = _template_values(template, file.name)
    return replace(file, doc_id=values.pop(ID_NAME, file.doc_id), labels=tuple(values.items()))


def _template_values(template: Template, name: str) -> dict[str, str]:
    """Returns a template's values in a path. With no id or extension, it may match a folder."""
    takes_folders = ID_NAME not in template.names and not template.extension
    stems = [template.stem_of(name), *(template.folders_of(name) if takes_folders else ())]
    return next((template.values_in(stem) or {} for stem in stems if stem), {})


def to_input_file(found: FoundFile, options: FileOptions) -> InputFile | None:
    """Works out a file's format, compression and partitions. Returns None if it is skipped."""
    if found.entry.version is None:
        raise TransientError(f"the input {found.location} is a link to nothing")
    name = escape_file_name(found.name)
    stem, extension, codec = _split_name(name)
    format_ = _format_by_name(extension, options, is_named=found.is_named)
    is_meant = (
        found.is_named or (stem.lower(), extension) == _AZURE_EXPORT or (codec and not extension)
    )
    is_other_format = _NEVER_RECORDS.fullmatch(extension) or extension in _FORMAT_OF_EXTENSION
    if format_ is None and (is_meant or not is_other_format):
        format_ = options.format
    if format_ is None and not is_meant:
        return None
    if found.entry.size is None:
        raise UsageError(
            f"{found.location} is a pipe or a device; save it to a file first, or pipe it into -"
        )
    folders = (folder.partition("=") for folder in name.split("/")[:-1])
    return InputFile(
        location=found.location,
        name=name,
        size=found.entry.size,
        version=found.entry.version,
        stem=stem,
        format=format_ or DEFAULT_FORMAT,
        is_format_assumed=format_ is None,
        codec=_CODECS.get(codec) if (format_ or DEFAULT_FORMAT).is_text else None,
        partitions=tuple((unquote(key), unquote(value)) for key, sign, value in folders if sign),
        doc_id=_path_id(name, options) if options.by_path else None,
    )


def _is_unfinished(found: FoundFile) -> bool:
    """Whether a file is named like a download in progress, and the user did not ask for it."""
    return not found.is_named and bool(_UNFINISHED.fullmatch(found.name))


def _may_hold_records(hidden: FoundFile) -> bool:
    """A dotfile belongs to a tool, as `.gitignore` does, unless it has a format's extension."""
    if hidden.entry.is_folder or not hidden.name.rpartition("/")[2].startswith("."):
        return True
    return _format_by_name(_split_name(hidden.name)[1], FileOptions()) is not None


def may_need_format(found: FoundFile) -> bool:
    return not _NEVER_RECORDS.fullmatch(_split_name(found.name)[1])


def _split_name(name: str) -> tuple[str, str, str]:
    """Returns a file's stem, its extension, and the extension of its compression.

    >>> _split_name("oslo/pump.1.JSON.gz"), _split_name("part-0.gz")
    (('pump.1', 'json', 'gz'), ('part-0', '', 'gz'))
    """
    parts = _FILE_NAME.fullmatch(name)
    assert parts, "every name matches"
    return parts["stem"], (parts["extension"] or "").lower(), (parts["codec"] or "").lower()


def _format_by_name(
    extension: str, options: FileOptions, *, is_named: bool = False
) -> Format | None:
    format_ = _FORMAT_OF_EXTENSION.get(extension)
    if format_ and format_.needs_format_flag and format_ is not options.format:
        are_documents = options.by_path or options.has_manifests
        return format_ if is_named or (are_documents and format_.is_for_documents) else None
    return format_


def _path_id(name: str, options: FileOptions) -> str:
    """Returns the id that a path gives. Only a format's extension is cut, so host names stay whole.

    >>> [_path_id(name, FileOptions()) for name in ("oslo/sw1.JSON.gz", "sw1.example.com")]
    ['oslo/sw1', 'sw1.example.com']
    """
    _, extension, codec = _split_name(name)
    name = name.rpartition(".")[0] if codec else name
    return name.rpartition(".")[0] if _format_by_name(extension, options, is_named=True) else name


_EXPORT_ADVICE = {
    "a Delta": "COPY (FROM delta_scan('TABLE')) TO 'export.parquet' in DuckDB. Or give the"
    " table's own folder as the input, which needs the extra twindiff[delta]",
    "an Iceberg": "COPY (FROM iceberg_scan('TABLE')) TO 'export.parquet' in DuckDB",
    "a Hudi": "spark.read.format('hudi').load('TABLE').write.parquet('export') in Spark",
}


def _refuse_lake_tables(parquet_files: Iterable[Location]) -> None:
    """Refuses the files of a Delta, Iceberg or Hudi table, as they also hold deleted rows.

    Every folder above the files is checked, as an INPUT may be just a part of a table.
    """
    folders = list(_folders_above(parquet_files))
    with ThreadPoolExecutor(MAX_PARALLEL_REQUESTS) as pool:
        for folder, kind in zip(folders, pool.map(_kind_of_table, folders), strict=True):
            if kind:
                raise UsageError(
                    f"{folder} is {kind} table, whose folder also holds removed rows; export its"
                    f" current rows to a new place and read those, as with {_EXPORT_ADVICE[kind]}"
                )


def _folders_above(files: Iterable[Location]) -> Iterator[Location]:
    seen: set[Location] = set()
    for file in files:
        folder = file.parent()
        while folder is not None and folder not in seen:
            seen.add(folder)
            yield folder
            folder = folder.parent()


def _kind_of_table(folder: Location) -> str | None:
    # The job may well have no right to look into the folders above its input.
    with suppress(PermissionError):
        if (folder / "_delta_log").is_dir():
            return "a Delta"
        if (folder / ".hoodie").is_dir():
            return "a Hudi"
        if any(".metadata.json" in name for name in (folder / "metadata").names()):
            return "an Iceberg"
    return None


@contextmanager
def failing_on_change(feeds: Sequence[FeedFiles]) -> Iterator[None]:
    """Fails if a file changes before the block ends, as what was read may then mix two versions.

    A change is also the likely cause of any other error in the block, so it is reported instead.
    """
    try:
        yield
    except Exception:
        _require_unchanged(feeds)
        raise
    _require_unchanged(feeds)


def _require_unchanged(feeds: Sequence[FeedFiles]) -> None:
    for feed in feeds:
        found = (file for given in feed.walked for file in _walk(given, feed.own))
        now = {(file.location.path, file.entry.version) for file in found}
        for file in feed.files:
            if file.is_listed and (file.location.path, file.version) not in now:
                raise TransientError(
                    f"{file.location} was changed or replaced while it was read;"
                    " run again once the export is finished"
                ) from None
