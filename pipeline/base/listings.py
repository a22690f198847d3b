"""What a listing says of a file or a folder, on a disk and in a bucket alike."""

import os
import stat
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

_VERSION_KEYS = ("size", "ETag", "etag", "generation", "LastModified", "last_modified", "mtime")
"""What fsspec's file systems call the facts that change with an object."""


class FileInfo(NamedTuple):
    """What lies at a path. A link is described by what it leads to."""

    is_folder: bool = False
    is_link: bool = False
    size: int | None = None
    """None for what is no plain file: a folder, a pipe, a link to nothing."""
    version: Hashable = None
    """Changes when a file is written or replaced. None for a link to nothing."""


def on_disk(path: str) -> FileInfo:
    found = os.lstat(path)
    is_link = stat.S_ISLNK(found.st_mode)
    try:
        found = os.stat(path) if is_link else found
    except FileNotFoundError:
        return FileInfo(is_link=True)
    size = found.st_size if stat.S_ISREG(found.st_mode) else None
    # Unlike the time of writing, the time of change cannot be set back.
    version = (found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)
    return FileInfo(stat.S_ISDIR(found.st_mode), is_link, size, version)


def in_bucket(info: dict[str, Any]) -> FileInfo:
    if info["type"] == "directory":
        return FileInfo(is_folder=True)
    return FileInfo(size=info["size"], version=tuple(str(info.get(key)) for key in _VERSION_KEYS))


def by_folder(top: str, found: Iterable[dict[str, Any]]) -> dict[str, dict[str, FileInfo]]:
    """Sorts what fsspec found below `top` into folders, which in a bucket are only prefixes."""
    listing: dict[str, dict[str, FileInfo]] = {top: {}}
    for info in found:
        *folders, name = info["name"].removeprefix(top.rstrip("/")).removeprefix("/").split("/")
        folder = top
        for step in folders:
            listing[folder][step] = FileInfo(is_folder=True)
            folder = f"{folder.rstrip('/')}/{step}"
            listing.setdefault(folder, {})
        if name:
            listing[folder].setdefault(name, in_bucket(info))
    return listing
