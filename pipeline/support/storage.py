"""Files on a local disk or behind a URL, through one small interface: `Location`."""

import os
import re
import shutil
import stat
import sys
import tempfile
import uuid
import weakref
from collections.abc import Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from pipeline.support.errors import TransientError, UsageError

MAX_PARALLEL_REQUESTS = 16
"""How many small requests to object storage may be under way together."""

_NEW_FILE_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_BLOCK_BYTES = 8 << 20
_URL = re.compile(r"[a-z][a-z0-9+]*://")
# In Azure's `abfss://container@account`, what stands before the @ is no credential.
_USER_INFO = re.compile(
    r"(?<=://)[^/\s:@]*:\S*@|(?<=://)(?<!abfs://)(?<!abfss://)(?<!wasb://)(?<!wasbs://)(?<!az://)[^/\s]*@"
)
_SIGNED_QUERY = re.compile(r"(://[^\s?]*)\?[^\s=]*=[^\s'\"]*")
_VERSION_KEYS = ("size", "ETag", "etag", "generation", "LastModified", "last_modified", "mtime")
"""The keys under which fsspec's file systems give the facts that change with an object."""


class FileInfo(NamedTuple):
    """What a listing says of a file or a folder. A link is described by what it leads to."""

    is_folder: bool = False
    is_link: bool = False
    size: int | None = None
    """None for anything but a plain file: a folder, a pipe, a broken link."""
    version: Hashable = None
    """Changes when a file is written or replaced. None for a broken link."""


def redact(text: str) -> str:
    """Removes the passwords and signatures that URLs in a text may carry."""
    return _SIGNED_QUERY.sub(r"\1", _USER_INFO.sub("", text))


@contextmanager
def translate_s3_errors() -> Iterator[None]:
    """Turns botocore's errors into ours. s3fs converts only a server's refusals, to `OSError`."""
    try:
        yield
    except Exception as error:
        boto = sys.modules.get("botocore.exceptions")
        if boto is None or not isinstance(error, boto.BotoCoreError | boto.ClientError):
            raise
        is_usage = isinstance(error, boto.ParamValidationError | boto.ProfileNotFound)
        raise (UsageError if is_usage else TransientError)(redact(f"S3: {error}")) from error


@dataclass(frozen=True)
class Location:
    """A file or a folder. fsspec reaches those behind a URL.

    A `UPath` would not do: it prints a URL's credentials, and has no atomic write.
    """

    path: str
    shown: str
    """The path as the user wrote it, without credentials: the only form for logs and reports."""
    url: str | None = None
    is_private: bool = False
    """Whether, on a disk, the files made here are for their owner alone."""

    @classmethod
    def of(cls, given: str | os.PathLike[str]) -> "Location":
        text = os.fspath(given).removeprefix("file://")
        if not text:
            raise UsageError("a path is empty; is a variable unset?")
        if not _URL.match(text):
            return cls(os.path.abspath(os.path.expanduser(text)), escape_file_name(text))
        if text.startswith("s3") and _USER_INFO.search(text):
            raise UsageError("give S3 credentials in the environment or a profile, not in the URL")
        return cls(_connect(text)[1], redact(text), text)

    def __str__(self) -> str:
        return self.shown

    def __truediv__(self, name: str) -> "Location":
        path, shown = self.path.rstrip("/"), self.shown.rstrip("/")
        return replace(self, path=f"{path}/{name}", shown=f"{shown}/{escape_file_name(name)}")

    def resolve_relative(self, path: str) -> str:
        """Resolves a path that is written in this file: a relative one starts at its folder."""
        if _URL.match(path) or path.startswith(("/", "~")):
            return path
        folder, slash, _ = (self.shown if self.is_local else self.url or "").rpartition("/")
        return folder + slash + path

    def private(self) -> "Location":
        return replace(self, is_private=True)

    def add_suffix(self, suffix: str) -> "Location":
        return replace(self, path=self.path + suffix, shown=self.shown + suffix)

    @property
    def is_local(self) -> bool:
        return self.url is None

    @property
    def fs(self) -> Any:
        return _connect(self.url or "file://")[0]

    def is_dir(self) -> bool:
        return os.path.isdir(self.path) if self.is_local else bool(self.fs.isdir(self.path))

    def real_path(self) -> str:
        """Returns a path that is the same for all the ways to reach one file or folder."""
        path = os.path.realpath(self.path) if self.is_local else self.fs.unstrip_protocol(self.path)
        return str(path).rstrip("/")

    def parent(self) -> "Location | None":
        """Returns None for a bucket, a folder in the root, or a web URL."""
        path, shown = self.path.rpartition("/")[0], self.shown.rpartition("/")[0]
        return replace(self, path=path, shown=shown) if path and "://" not in path else None

    def require_bucket(self) -> None:
        """Raises if the S3 bucket does not exist. A file may be late, but a bucket is misspelt."""
        if self.url and self.url.startswith("s3"):
            bucket = self.path.partition("/")[0]
            # Any other refusal proves nothing: a job may have rights to only a part of a bucket.
            with suppress(OSError):
                try:
                    self.fs.call_s3("head_bucket", Bucket=bucket)
                except FileNotFoundError:
                    raise UsageError(f"there is no bucket {bucket}, which {self} names") from None

    def entry(self) -> FileInfo | None:
        try:
            return _stat(self.path) if self.is_local else _from_fsspec(self.fs.info(self.path))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def listing(self, *, at_any_depth: bool) -> dict[str, dict[str, FileInfo]]:
        """Returns `{folder's path: {name: entry}}` for this folder.

        In a bucket, `at_any_depth` adds the folders below, as one deep listing costs far less than
        one for each folder.
        """
        if self.is_local:
            entries = {name: (self / name).entry() for name in os.listdir(self.path)}
            # A temporary file may be gone by the time that it is looked at.
            return {self.path: {name: entry for name, entry in entries.items() if entry}}
        root = self.path.rstrip("/")
        if at_any_depth:
            return _group_by_folder(self.path, self.fs.find(root, detail=True).values())
        return _group_by_folder(self.path, self.fs.ls(root, detail=True))

    def names(self) -> list[str]:
        """Returns the names directly in this folder, or none if the folder does not exist."""
        try:
            found = os.listdir(self.path) if self.is_local else self.fs.ls(self.path, detail=False)
        except (FileNotFoundError, NotADirectoryError):
            return []
        return sorted(path.rstrip("/").rpartition("/")[2] for path in found)

    def walk(self) -> list[str]:
        """Returns the relative names of the files below this folder."""
        if self.is_local:
            levels = os.walk(self.path, onerror=_raise)
            paths = [f"{folder}/{name}" for folder, _, names in levels for name in names]
        else:
            paths = [path for path in self.fs.find(self.path) if not path.endswith("/")]
        # For a folder with nothing in it, some servers find the folder itself.
        below = self.path.rstrip("/") + "/"
        return [path.removeprefix(below) for path in paths if path.startswith(below)]

    def files_below(self) -> list[str]:
        """Like `walk`, but the folder may be missing, or changed meanwhile by another process."""
        if not self.is_local:
            return self.walk()
        below = len(self.path) + 1
        levels = os.walk(self.path)
        return [f"{folder}/{name}"[below:] for folder, _, names in levels for name in names]

    def remove_folder(self) -> None:
        """Removes this folder, even if another process is removing it too, or adding to it."""
        remove_files(self / name for name in self.files_below())
        if self.is_local:
            with suppress(OSError):
                os.rmdir(self.path)

    def read(self) -> bytes:
        """Returns the whole file: the old or the new, if another run replaces it meanwhile."""
        return Path(self.path).read_bytes() if self.is_local else bytes(self.fs.cat_file(self.path))

    def open(self, *, read_ahead: bool = True) -> BinaryIO:
        """Opens to read. In a bucket, reads raise `OSError` once the file is replaced or gone."""
        if self.is_local:
            return open(self.path, "rb")
        cache = "readahead" if read_ahead else "none"
        stream: BinaryIO = self.fs.open(self.path, "rb", block_size=_BLOCK_BYTES, cache_type=cache)
        return stream

    def prepare_to_write(self) -> "Location":
        """Makes the folder of an output file that a user has named, and follows a symbolic link."""
        if not self.is_local:
            return self
        os.makedirs(os.path.dirname(path := self.real_path()), exist_ok=True)
        return replace(self, path=path)

    @contextmanager
    def create(self, *, durable: bool = False) -> Iterator[BinaryIO]:
        """Writes the file atomically, so that a task may safely run twice at once."""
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
            mode = 0o600 if self.is_private else 0o666
            with open(os.open(partial, _NEW_FILE_FLAGS, mode), "wb") as stream:
                yield stream
                stream.flush()
                if durable:
                    os.fsync(stream.fileno())
            partial.replace(self.path)
        finally:
            partial.unlink(missing_ok=True)

    def copy_to(self, target: "Location") -> "Location":
        with self.open() as source, target.create(durable=True) as copy:
            shutil.copyfileobj(source, copy)
        return target

    def move_to(self, target: "Location") -> None:
        """Moves a local file atomically, into a bucket or within its disk."""
        if target.is_local:
            os.makedirs(os.path.dirname(target.path), exist_ok=True)
            with self.open() as stream:
                os.fsync(stream.fileno())
            os.replace(self.path, target.path)
        else:
            target.fs.put_file(self.path, target.path)
            os.unlink(self.path)


def make_scratch_folder(owner: object, within: Location | None = None) -> Location:
    """Makes a private local folder, which is removed when `owner` is garbage collected."""
    path = tempfile.mkdtemp(prefix="twindiff-", dir=within.path if within else None)
    weakref.finalize(owner, shutil.rmtree, path, ignore_errors=True)
    return Location.of(path)


def remove_files(files: Iterable[Location]) -> None:
    """Removes files, of which another process may have removed some already."""

    def remove_one(file: Location) -> None:
        with suppress(FileNotFoundError):
            (os.unlink if file.is_local else file.fs.rm_file)(file.path)

    with ThreadPoolExecutor(MAX_PARALLEL_REQUESTS) as pool:
        list(pool.map(remove_one, files))


def escape_file_name(name: str) -> str:
    """Escapes the bytes of a file's name that are not UTF-8, as the report's text must be."""
    return os.fsencode(name).decode(errors="backslashreplace")


def _stat(path: str) -> FileInfo:
    status = os.lstat(path)
    is_link = stat.S_ISLNK(status.st_mode)
    try:
        status = os.stat(path) if is_link else status
    except FileNotFoundError:
        return FileInfo(is_link=True)
    size = status.st_size if stat.S_ISREG(status.st_mode) else None
    # The version includes ctime because, unlike mtime, it cannot be set back.
    version = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return FileInfo(stat.S_ISDIR(status.st_mode), is_link, size, version)


def _from_fsspec(info: dict[str, Any]) -> FileInfo:
    if info["type"] == "directory":
        return FileInfo(is_folder=True)
    return FileInfo(size=info["size"], version=tuple(str(info.get(key)) for key in _VERSION_KEYS))


def _group_by_folder(top: str, found: Iterable[dict[str, Any]]) -> dict[str, dict[str, FileInfo]]:
    """Sorts what fsspec found below `top` into folders, which in a bucket are only prefixes."""
    listing: dict[str, dict[str, FileInfo]] = {top: {}}
    for info in found:
        *folders, name = info["name"].removeprefix(top.rstrip("/")).removeprefix("/").split("/")
        folder = top
        for subfolder in folders:
            listing[folder][subfolder] = FileInfo(is_folder=True)
            folder = f"{folder.rstrip('/')}/{subfolder}"
            listing.setdefault(folder, {})
        if name:
            listing[folder].setdefault(name, _from_fsspec(info))
    return listing


def _connect(url: str) -> tuple[Any, str]:
    from fsspec.core import url_to_fs

    try:
        # Other runs change the folders that we list, so no listing may be cached.
        fs, path = url_to_fs(url, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        raise UsageError(redact(f"cannot reach {url}: {error}")) from None
    return fs, path


def _raise(error: OSError) -> None:
    raise error
