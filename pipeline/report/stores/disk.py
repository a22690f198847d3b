"""A report on a local or network disk.

`run_date=D` is a symbolic link into `.runs/`, because a link can be replaced in one step and a
folder cannot. A run is live while it holds a lock, which the kernel frees however the run ends.
"""

import ctypes
import errno
import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from datetime import date
from pathlib import Path

from pipeline.report.format import RUNS, Manifest, date_folder
from pipeline.report.stores.store import SCRATCH, Draft, Store, is_run_id, new_run_id
from pipeline.report.tables import TABLES
from pipeline.support.errors import UsageError
from pipeline.support.storage import Location

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_UNSUPPORTED = errno.ENOTSUP, errno.ENOSYS, errno.ENOLCK, errno.EPERM, errno.EINVAL, errno.EPROTO


class DiskStore(Store):
    @property
    def _runs(self) -> Path:
        return Path(self.report.path, RUNS)

    @contextmanager
    def draft(self, run_date: date, *, shared: bool) -> Iterator[Draft]:
        try:
            self._runs.mkdir(parents=True, exist_ok=True)
        except (FileExistsError, NotADirectoryError):
            raise UsageError(f"--out {self.report} is a file, and has to be a folder") from None
        run_id = new_run_id()
        with (
            _require_feature("file locks", self.report),
            self._lock_report(),
            _require_feature("symbolic links", self.report),
        ):
            self._make_link(run_id).unlink()
        self._sweep_if_possible()
        folder = self.report / RUNS / run_id
        with ExitStack() as stack:
            stack.callback(self._sweep_if_possible)
            with self._lock_report():
                stack.enter_context(_lock_file(self._runs / f"{run_id}.lock"))
            for table in TABLES:
                Path(folder.path, table.name).mkdir(parents=True)
            # Scratch files hold the input, secrets and all.
            Path(folder.path, SCRATCH).mkdir(mode=0o700)
            yield Draft(run_id, run_date, folder, (folder / SCRATCH).private())

    def publish(self, draft: Draft, manifest: Manifest, instead_of: str | None = None) -> Manifest:
        folder = Path(draft.folder.path)
        shutil.rmtree(draft.scratch.path)
        for left_by_a_lost_worker in folder.glob("*/.*.partial"):
            left_by_a_lost_worker.unlink(missing_ok=True)
        for table in TABLES:
            _fsync_folder(folder / table.name)
        link = self._make_link(draft.run_id)
        with self._lock_report():
            manifest = self._write_manifest(draft.folder, draft.run_date, manifest, instead_of)
            _fsync_folder(folder)
            _fsync_folder(self._runs)
            final = Path(date_folder(self.report, draft.run_date).path)
            if _is_real_folder(final) and _try_exchange(link, final):
                link.rename(self._runs / new_run_id())
            else:
                self._move_real_folder_aside(draft.run_date)
                link.replace(final)
        _fsync_folder(Path(self.report.path))
        return manifest

    def withdraw(self, run_date: date) -> None:
        self._runs.mkdir(exist_ok=True)
        with self._lock_report():
            self._move_real_folder_aside(run_date)
            Path(date_folder(self.report, run_date).path).unlink(missing_ok=True)

    def sweep(self) -> int:
        if not self._runs.is_dir():
            return 0
        with self._lock_report():
            links = (path for path in Path(self.report.path).iterdir() if path.is_symlink())
            published = {link.readlink().name for link in links}
            found = [path for path in self._runs.iterdir() if is_run_id(path.stem)]
            dead = [p for p in found if p.name not in published and not self._is_live(p.stem)]
        folders = [path for path in dead if not path.suffix or _is_real_folder(path)]
        for path in dead:
            if path in folders:
                # Another run may be sweeping the same folder.
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink(missing_ok=True)
        for path in folders:
            # What is still there cannot be removed, and this raises the reason.
            with suppress(FileNotFoundError):
                shutil.rmtree(path)
        return len(folders)

    def _sweep_if_possible(self) -> None:
        with self.warn_if_cleanup_fails("they are never read, but take up space"):
            self.sweep()

    def _make_link(self, run_id: str) -> Path:
        """Makes a link that leads to the run once it is moved up into the report's folder."""
        link = self._runs / f"{run_id}.link"
        link.symlink_to(f"{RUNS}/{run_id}")
        return link

    def _lock_report(self) -> AbstractContextManager[None]:
        """A brief lock, so that no sweep sees a run that is half begun or half published."""
        return _lock_file(self._runs / ".lock")

    def _is_live(self, run_id: str) -> bool:
        try:
            with suppress(FileNotFoundError), (self._runs / f"{run_id}.lock").open("rb") as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        return False

    def _move_real_folder_aside(self, run_date: date) -> None:
        if _is_real_folder(folder := Path(date_folder(self.report, run_date).path)):
            folder.rename(self._runs / new_run_id())


def _is_real_folder(path: Path) -> bool:
    """In a report that was copied without its links, a date is a real folder."""
    return path.is_dir() and not path.is_symlink()


def _try_exchange(link: Path, folder: Path) -> bool:
    """Swaps a link and a folder in one step, by a Linux call that Python does not wrap."""
    exchange = getattr(ctypes.CDLL(None), "renameat2", None)
    arguments = _AT_FDCWD, bytes(link), _AT_FDCWD, bytes(folder), _RENAME_EXCHANGE
    return exchange is not None and exchange(*arguments) == 0


@contextmanager
def _require_feature(feature: str, report: Location) -> Iterator[None]:
    """Refuses early a mount that lacks links or locks, as some SMB, FAT, NFS and FUSE mounts do."""
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        raise UsageError(
            f"--out {report} is on a file system without {feature} ({error.strerror}), which a"
            " report needs to be replaced in one step; use another disk, or a URL such as s3://"
        ) from None


@contextmanager
def _lock_file(path: Path) -> Iterator[None]:
    with path.open("ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _fsync_folder(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
