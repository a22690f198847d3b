"""Finds the files behind each INPUT."""

import glob
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from urllib.parse import unquote

from pipeline.base.errors import TransientError
from pipeline.base.storage import Location, printable
from pipeline.read.files.formats import DEFAULT_FORMAT, FORMATS
from pipeline.read.files.units import InputFile

_FORMATS = {extension: one for one in FORMATS.values() for extension in one.extensions}
_CODECS = {"gz": "gzip", "gzip": "gzip", "zst": "zstd", "zstd": "zstd"}
_NAME = re.compile(
    rf"(?:.*/)?(?P<stem>.*?)(?:\.(?P<format>[^./]*?))??(?:\.(?P<codec>{'|'.join(_CODECS)}))?",
    re.IGNORECASE | re.DOTALL,
)
_AZURE_EXPORT = "devices.txt"


def find_files(
    inputs: Sequence[str], is_own: Callable[[Location], bool]
) -> tuple[list[InputFile], list[str]]:
    """The files in the order of the inputs, and those passed over for their extension.

    The run's own rules and report may lie in an input folder, and are left out of it.
    """
    files: list[InputFile] = []
    passed_over: list[str] = []
    for given in inputs:
        before = len(files)
        for location, name, size, is_named in _expand(given):
            if not is_named and is_own(location):
                continue
            if is_named or _has_known_extension(name):
                files.append(_describe(location, name, size))
            else:
                passed_over.append(location.shown)
        if len(files) == before:
            raise TransientError(f"{Location.of(given)} holds no JSONL, JSON or Parquet file")
    paths_by_name = Counter(name for name, _ in {(file.name, file.location.path) for file in files})
    return [
        replace(file, name=file.location.shown) if paths_by_name[file.name] > 1 else file
        for file in files
    ], passed_over


def _expand(given: str) -> Iterator[tuple[Location, str, int | None, bool]]:
    """Each file, its name below the INPUT, its size if known, and whether it was named."""
    location = Location.of(given)
    if location.is_dir():
        yield from _below(location, "")
        return
    try:
        # A file that exists is meant, even if its name has brackets.
        yield location, location.shown.rpartition("/")[2], location.size(), True
        return
    except (FileNotFoundError, NotADirectoryError):
        if not glob.has_magic(given):
            raise TransientError(f"the input {location} is not there") from None
    base, pattern = _split_glob(given)
    names = sorted(name.rstrip("/") for name in base.glob(pattern) if not _is_hidden(name))
    if not names:
        raise TransientError(f"no file matches {location}")
    for name in names:
        if not (base / name).is_dir():
            yield base / name, name, None, not pattern.endswith("*")
        elif "**" not in pattern:
            yield from _below(base / name, f"{name}/")


def _split_glob(given: str) -> tuple[Location, str]:
    """The folder where the pattern starts. Brackets in the name of a real folder are no pattern."""
    segments = given.split("/")
    for count, segment in enumerate(segments[:-1]):
        if glob.has_magic(segment) and not Location.of("/".join(segments[: count + 1])).is_dir():
            break
    else:
        count = len(segments) - 1
    folder = "/".join([*segments[:count], ""]) or "."
    return Location.of(folder), "/".join(segments[count:])


def _below(folder: Location, prefix: str) -> Iterator[tuple[Location, str, int | None, bool]]:
    for name, size in sorted(folder.walk().items()):
        if not _is_hidden(name):
            yield folder / name, prefix + name, size, False


def _is_hidden(name: str) -> bool:
    """Markers such as `_SUCCESS`, and what Spark and rsync are still writing."""
    return any(part.startswith(("_", ".")) and "=" not in part for part in name.split("/"))


def _parts(name: str) -> tuple[str, str, str]:
    parts = _NAME.fullmatch(name)
    assert parts, "every name matches"
    return parts["stem"], (parts["format"] or "").lower(), (parts["codec"] or "").lower()


def _has_known_extension(name: str) -> bool:
    stem, extension, codec = _parts(name)
    is_azure_export = f"{stem}.{extension}".lower() == _AZURE_EXPORT
    return extension in _FORMATS or is_azure_export or bool(codec and not extension)


def _describe(location: Location, name: str, size: int | None) -> InputFile:
    name = printable(name)
    stem, extension, codec = _parts(name)
    folders = (folder.partition("=") for folder in name.split("/")[:-1])
    format_ = _FORMATS.get(extension, DEFAULT_FORMAT)
    return InputFile(
        location=location,
        name=name,
        size=location.size() if size is None else size,
        stem=stem,
        format=format_,
        codec=_CODECS.get(codec) if format_.is_text else None,
        partitions=tuple(
            (unquote(key), unquote(value)) for key, is_set, value in folders if is_set
        ),
    )
