"""Files on a local disk or behind a URL, through one small interface."""

import glob
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

from pipeline.base.errors import UsageError

_READ_AHEAD = 8 << 20
_URL = re.compile(r"[a-z][a-z0-9+]*://")
_USER_INFO = re.compile(r"(?<=://)(?:[^/\s:@]*:\S*|[^/\s]*)@")
_SIGNED_QUERY = re.compile(r"(://[^\s?]*)\?[^\s=]*=[^\s'\"]*")


def redact(text: str) -> str:
    """Without the passwords and signatures that URLs may carry."""
    return _SIGNED_QUERY.sub(r"\1", _USER_INFO.sub("", text))


@dataclass(frozen=True)
class Location:
    path: str
    shown: str
    """As the user wrote it, less credentials: the only form for logs and reports."""
    url: str | None = None

    @classmethod
    def of(cls, given: str | os.PathLike[str]) -> "Location":
        text = os.fspath(given).removeprefix("file://")
        if not text:
            raise UsageError("a path is empty; is a variable unset?")
        if not _URL.match(text):
            return cls(os.path.abspath(os.path.expanduser(text)), printable(text))
        if text.startswith("s3") and _USER_INFO.search(text):
            raise UsageError("give S3 credentials in the environment or a profile, not in the URL")
        return cls(_connect(text)[1], redact(text), text)

    def __str__(self) -> str:
        return self.shown

    def __truediv__(self, name: str) -> "Location":
        path, shown = self.path.rstrip("/"), self.shown.rstrip("/")
        return replace(self, path=f"{path}/{name}", shown=f"{shown}/{printable(name)}")

    def suffixed(self, suffix: str) -> "Location":
        return replace(self, path=self.path + suffix, shown=self.shown + suffix)

    @property
    def is_local(self) -> bool:
        return self.url is None

    @property
    def fs(self) -> Any:
        return _connect(self.url or "file://")[0]

    def is_dir(self) -> bool:
        return os.path.isdir(self.path) if self.is_local else bool(self.fs.isdir(self.path))

    def size(self) -> int:
        if not self.is_local:
            return int(self.fs.size(self.path))
        if os.path.exists(self.path) and not os.path.isfile(self.path):
            raise UsageError(f"{self} is a pipe or a device; save it to a file first")
        return os.path.getsize(self.path)

    def names(self) -> list[str]:
        """What lies directly in this folder; nothing if there is no such folder."""
        try:
            found = os.listdir(self.path) if self.is_local else self.fs.ls(self.path, detail=False)
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted(path.rstrip("/").rpartition("/")[2] for path in found)

    def walk(self) -> dict[str, int | None]:
        """The files below this folder, by relative name, with their sizes if listed too."""
        if not self.is_local:
            found = self.fs.find(self.path, detail=True).items()
            start = len(self.path.rstrip("/")) + 1
            return {path[start:]: info["size"] for path, info in found if not path.endswith("/")}
        files: dict[str, int | None] = {}
        for folder, folders, names in os.walk(self.path, onerror=_raise, followlinks=True):
            folders[:] = [name for name in folders if not name.startswith(".")]
            files |= {os.path.relpath(f"{folder}/{name}", self.path): None for name in names}
        return files

    def glob(self, pattern: str) -> list[str]:
        """The relative names below this folder that match."""
        if self.is_local:
            return glob.glob(pattern, root_dir=self.path, recursive=True)
        folder = self.path.rstrip("/")
        return [path[len(folder) + 1 :] for path in self.fs.glob(f"{folder}/{pattern}")]

    def open(self, *, read_ahead: bool = True) -> BinaryIO:
        if self.is_local:
            return open(self.path, "rb")
        cache = "readahead" if read_ahead else "none"
        stream: BinaryIO = self.fs.open(self.path, "rb", block_size=_READ_AHEAD, cache_type=cache)
        return stream

    @contextmanager
    def create(self, *, durable: bool = False) -> Iterator[BinaryIO]:
        """The file appears whole or not at all, so a task may safely run twice at once."""
        if not self.is_local:
            upload = self.fs.open(self.path, "wb", autocommit=False)
            try:
                with upload:
                    yield upload
            except BaseException:
                upload.discard()
                raise
            upload.commit()
            return
        partial = Path(self.path).with_name(f".{uuid.uuid4().hex}.partial")
        try:
            with partial.open("wb") as stream:
                yield stream
                stream.flush()
                if durable:
                    os.fsync(stream.fileno())
            partial.replace(self.path)
        finally:
            partial.unlink(missing_ok=True)


def _connect(url: str) -> tuple[Any, str]:
    from fsspec.core import url_to_fs

    try:
        # Other runs change the folders that we list, so no listing may be remembered.
        fs, path = url_to_fs(url, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        raise UsageError(redact(f"cannot reach {url}: {error}")) from None
    return fs, path


def printable(name: str) -> str:
    """A file's name need not be UTF-8, but the report's text must be."""
    return os.fsencode(name).decode(errors="backslashreplace")


def _raise(error: OSError) -> None:
    raise error
