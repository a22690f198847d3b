"""A report in object storage, which has no links, renames or locks.

The manifest is the commit point: it is written last, and names the files that count.
A run is live while it keeps touching its heartbeat.
"""

import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, date, datetime, timedelta

from pipeline.report.format import (
    MANIFEST,
    RUNS,
    DamagedDateError,
    Manifest,
    date_folder,
    folder_dates,
    read_manifest,
)
from pipeline.report.stores.store import SCRATCH, Draft, Store, is_run_id, new_run_id, run_id_of
from pipeline.support.storage import MAX_PARALLEL_REQUESTS, Location, remove_files

_HEARTBEAT = "heartbeat"
DEAD_AFTER = timedelta(hours=1)
_BEAT_SECONDS = 60


class ObjectStore(Store):
    @contextmanager
    def draft(self, run_date: date, *, shared: bool) -> Iterator[Draft]:
        run_id = new_run_id()
        folder = self.report / RUNS / run_id
        with ExitStack() as stack:
            stack.callback(self._clean_up, folder, run_date)
            stack.enter_context(_keep_heartbeat(folder / _HEARTBEAT))
            if shared:
                scratch = folder / SCRATCH
            else:
                scratch = Location.of(
                    stack.enter_context(tempfile.TemporaryDirectory(prefix="twindiff-"))
                )
            yield Draft(run_id, run_date, folder, scratch.private())

    def publish(self, draft: Draft, manifest: Manifest, instead_of: str | None = None) -> Manifest:
        final = date_folder(self.report, draft.run_date)

        def copy(name: str) -> None:
            final.fs.cp_file((draft.folder / name).path, (final / name).path)

        with ThreadPoolExecutor(MAX_PARALLEL_REQUESTS) as pool:
            list(pool.map(copy, manifest.files))
        return self._write_manifest(final, draft.run_date, manifest, instead_of)

    def withdraw(self, run_date: date) -> None:
        remove_files([date_folder(self.report, run_date) / MANIFEST])

    def sweep(self) -> int:
        dead = set()
        for run in filter(self._has_ended, (self.report / RUNS).names()):
            # Some servers list a finished run's folder for a while after its files have gone.
            if files := _files_in(self.report / RUNS / run):
                remove_files(files)
                dead.add(run)
        return len(dead.union(*map(self._sweep_date, folder_dates(self.report))))

    def _clean_up(self, folder: Location, run_date: date) -> None:
        with self.warn_if_cleanup_fails(
            "until they are, a plain glob may see two runs of this date"
        ):
            remove_files(_files_in(folder))
            self._sweep_date(run_date)

    def _sweep_date(self, run_date: date) -> set[str]:
        folder = date_folder(self.report, run_date)
        names = [name for name in folder.walk() if name.endswith(".parquet")]
        # Look at heartbeats before the manifest: a run that has ended can no longer be published.
        ended = set(filter(self._has_ended, set(map(run_id_of, names))))
        try:
            manifest = read_manifest(self.report, run_date)
        except DamagedDateError:
            # The published run is unknown, so all files stay until the date is rerun or removed.
            return set()
        dead = ended - {manifest.run_id} if manifest else ended
        remove_files([folder / name for name in names if run_id_of(name) in dead])
        return dead

    def _has_ended(self, run_id: str) -> bool:
        if not is_run_id(run_id):
            return False
        try:
            last_beat = (self.report / RUNS / run_id / _HEARTBEAT).read().decode()
        except FileNotFoundError:
            return True
        return datetime.now(UTC) - datetime.fromisoformat(last_beat) >= DEAD_AFTER


@contextmanager
def _keep_heartbeat(heartbeat: Location) -> Iterator[None]:
    def beat() -> None:
        heartbeat.fs.pipe_file(heartbeat.path, datetime.now(UTC).isoformat().encode())

    def keep_beating() -> None:
        while not stopped.wait(_BEAT_SECONDS):
            with suppress(Exception):
                beat()

    beat()
    stopped = threading.Event()
    thread = threading.Thread(target=keep_beating, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join()


def _files_in(folder: Location) -> list[Location]:
    return [folder / name for name in folder.walk()]
