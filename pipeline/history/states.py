"""Finds the state of each date among a report's files, and works out those that are not there.

A state is named after the runs that went into it, so a rerun or a backfill changes the names of all
later states. No file is ever changed, and none can be stale: it is either the wanted one or unused.
So writers need no lock, and one that is killed leaves nothing that could mislead.
"""

import hashlib
import re
import shutil
import tempfile
import threading
import time
import weakref
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from datetime import date
from functools import cached_property, partial
from typing import NamedTuple

from pipeline.base.report_format import HISTORY, DamagedDateError
from pipeline.base.storage import Location, remove
from pipeline.history.database import ReportFiles, open_database
from pipeline.history.snapshot import Run, Snapshot
from pipeline.history.step import next_state, pruned_state
from pipeline.history.tables import COLUMNS, VERSION, Notes, State

Progress = Callable[[int, int], None]
"""Is called before each step with the steps done and those to do in all."""

_FILE = re.compile(
    r"(step|pruned)\.([0-9]{4}-[0-9]{2}-[0-9]{2})\.([0-9a-f]+)\.([0-9a-f]+)\.([a-z_]+)\.[0-9a-f]{8}"
    r"\.parquet"
)


class Name(NamedTuple):
    """A state's name. Its files are `KIND.DATE.PARENT.KEY.TABLE.CHECKSUM.parquet`."""

    kind: str
    """`step`, or `pruned` for what is kept of the last pruned date."""
    run_date: date
    parent: int
    """The key of the state before. A pruned state has the time of writing: the latest counts."""
    key: int
    """The XOR of a hash of each run that went into it, which a stock DuckDB can work out too."""


class History:
    """The states of a snapshot. Those that it works out go into `folder`, else to scratch space."""

    def __init__(
        self,
        snapshot: Snapshot,
        *,
        folder: Location | None = None,
        scratch: Location | None = None,
        progress: Progress | None = None,
    ) -> None:
        self.snapshot, self._folder, self._given_scratch = snapshot, folder, scratch
        self._progress, self._lock = progress or (lambda *_: None), threading.RLock()
        self._intact: set[Location] = set()
        self._files = defaultdict[tuple[Name, str], list[Location]](list)
        self._add(snapshot.report / HISTORY, snapshot.history_files)
        if folder not in (None, snapshot.report / HISTORY):
            self._add(folder, folder.names())
        self.runs = {run.run_date: run for run in snapshot.runs}
        self.pruned = self._latest_pruned()
        self.steps = self._names()
        self.worked_out: list[date] = []

    def is_pruned(self, run_date: date) -> bool:
        return self.pruned is not None and run_date <= self.pruned.run_date

    def stands_alone(self, run_date: date) -> bool:
        """Whether a date is compared with no other, and no other with it."""
        manifest = self.runs[run_date].manifest if run_date in self.runs else None
        return self.is_pruned(run_date) or bool(manifest and manifest.numbered_ids)

    def leading_to(self, step: Name) -> list[Name]:
        """Returns the steps of the dates that went into a state and are not pruned, itself last."""
        if self.stands_alone(step.run_date):
            return [step]
        dates = (day for day in self.steps if day <= step.run_date and not self.stands_alone(day))
        return [self.steps[day] for day in dates]

    def last_before(self, run_date: date) -> Name | None:
        """Returns the state of the dates before this one, or else that of the pruned dates."""
        earlier = (day for day in self.steps if day < run_date and not self.stands_alone(day))
        return max((self.steps[day] for day in earlier), default=self.pruned)

    def file(self, name: Name, table: str) -> Location:
        """Returns a file that has been held to its checksum. DuckDB asks from several threads."""
        with self._lock:
            return self._find(name, table) or self._work_out(name)[table]

    def complete(self, *, check_files: bool) -> None:
        """Works out every step that has a file missing or, if asked, damaged."""
        # The newest comes first, so that those before it are worked out on the way.
        for step in reversed(self.steps.values()):
            is_listed = all(self._files[step, table] for table in self._tables_of(step))
            if not (self._stored(step) if check_files else is_listed):
                self._work_out(step)
        if self.pruned and check_files:
            self._pruned_state(self.pruned)

    def carry_into(self, first_kept: date) -> None:
        """Stores what this date takes over from those before it, so that they can be pruned.

        If they are pruned already, it is stored again only to hide more secrets.
        """
        last = self.last_before(first_kept)
        later = (day for day in self.runs if day >= first_kept and not self.is_pruned(day))
        run = next((self.runs[day] for day in later if self.runs[day].manifest), None)
        if last is None or run is None or run.manifest is None:
            return
        if last == self.pruned:
            notes = self._notes_in(self.file(last, "notes"))
            if notes.masked_for == run.digest or not run.manifest.secrets.fields:
                return
        state = self._stored(last) or self._work_out(last)
        written = max(time.time_ns() // 1000, self.pruned.parent + 1 if self.pruned else 0)
        files = pruned_state(state, run, run.manifest, self.snapshot, self._scratch)
        self._keep(last._replace(kind="pruned", parent=written), files)

    def in_use(self) -> set[Location]:
        """Returns the files that count, or that may soon: `prune` may be writing a newer state."""
        wanted, used = set(self.steps.values()), set[Location]()
        for (name, table), files in self._files.items():
            if name in wanted or (name.kind == "pruned" and name >= (self.pruned or name)):
                # Two runs at once may both have stored a state. Both keep the same copy.
                used.update(files if len(files) < 2 else filter(None, [self._find(name, table)]))
        return used

    def _add(self, folder: Location, names: Iterable[str]) -> None:
        for match in filter(None, map(_FILE.fullmatch, names)):
            kind, day, parent, key, table = match.groups()
            name = Name(kind, date.fromisoformat(day), int(parent, 16), int(key, 16))
            self._files[name, table].append(folder / match[0])

    def _latest_pruned(self) -> Name | None:
        """`notes` is written last, so a state without it is unfinished: unless its date is gone."""
        files = [(name, table) for name, table in self._files if name.kind == "pruned"]
        finished = [name for name, table in files if table == "notes"]
        damaged = [name for name, _ in files if all(day > name.run_date for day in self.runs)]
        return max(finished or damaged, default=None)

    def _names(self) -> dict[date, Name]:
        stored = {name[:3]: name for name, _ in self._files}
        steps, key = {}, self.pruned.key if self.pruned else 0
        for day, run in self.runs.items():
            parent = 0 if self.stands_alone(day) else key
            step = Name("step", day, parent, parent ^ _hash_of(run))
            # A run whose manifest is damaged is taken to be the one that the history went by.
            steps[day] = step if run.manifest else stored.get(step[:3], step)
            key = key if self.stands_alone(day) else steps[day].key
        return steps

    def _find(self, name: Name, table: str) -> Location | None:
        for file in self._files[name, table]:
            with suppress(FileNotFoundError):
                if file in self._intact or _checksum(file) == file.path.split(".")[-2]:
                    self._intact.add(file)
                    return file
        return None

    def _stored(self, name: Name) -> State | None:
        tables = self._tables_of(name)
        files = {table: file for table in tables if (file := self._find(name, table))}
        may_be_older = name.kind == "pruned" and "notes" in files and len(files) < len(tables)
        wanted = self._notes_in(files["notes"]).tables if may_be_older else tables
        return files if all(table in files for table in wanted) else None

    def _tables_of(self, name: Name) -> list[str]:
        manifest = self.runs[name.run_date].manifest if name.kind == "step" else None
        return [*COLUMNS, "splits"] if manifest and manifest.peers else list(COLUMNS)

    def _notes_in(self, file: Location) -> Notes:
        with open_database(ReportFiles(self.snapshot.report), None) as db:
            return Notes.read(db, file)

    def _pruned_state(self, name: Name) -> State:
        if state := self._stored(name):
            return state
        folder, day = self.snapshot.report / HISTORY, name.run_date
        lost = f"the files {folder}/pruned.*, kept of the dates up to {day}, are damaged"
        way_out = "restore them, or remove them to start the history after that date"
        raise DamagedDateError(day, f"{lost}; {way_out}")

    def _work_out(self, wanted: Name) -> State:
        """Goes back to the latest state that is whole, and takes each step from there."""
        steps = [] if wanted.kind == "pruned" else self.leading_to(wanted)
        start, state = max(len(steps) - 1, 0), None
        while start and not (state := self._stored(steps[start - 1])):
            start -= 1
        if self.pruned and wanted.parent and not state:
            state = self._pruned_state(self.pruned)
        snapshot = replace(self.snapshot, runs=tuple(self.runs[step.run_date] for step in steps))
        for done, step in enumerate(steps[start:]):
            self._progress(done, len(steps) - start)
            files = next_state(state, self.runs[step.run_date], snapshot, self._scratch)
            state = self._keep(step, files)
            self.worked_out.append(step.run_date)
        return state or {}

    def _keep(self, name: Name, files: State) -> State:
        folder, kept = self._folder or self._scratch, {}
        prefix = f"{name.kind}.{name.run_date}.{name.parent:015x}.{name.key:015x}"
        for table, file in files.items():
            kept[table] = folder / f"{prefix}.{table}.{_checksum(file)}.parquet"
            file.move_to(kept[table])
            self._files[name, table].append(kept[table])
            self._intact.add(kept[table])
        return kept

    @cached_property
    def _scratch(self) -> Location:
        within = self._given_scratch.path if self._given_scratch else None
        path = tempfile.mkdtemp(prefix="twindiff-", dir=within)
        weakref.finalize(self, shutil.rmtree, path, ignore_errors=True)
        return Location.of(path)


def sweep(report: Location) -> None:
    """Removes the states that reruns, backfills and `prune` have left unused."""
    folder = report / HISTORY
    # In this order: whatever a run has stored by now, the snapshot has that run or a later one.
    names = filter(_FILE.fullmatch, folder.names())
    remove({folder / name for name in names} - History(Snapshot.of(report)).in_use())


def _hash_of(run: Run) -> int:
    text = f"{VERSION} {run.run_date} {run.digest}"
    return int(hashlib.md5(text.encode(), usedforsecurity=False).hexdigest()[:15], 16)


def _checksum(file: Location) -> str:
    checksum = 0
    with file.open(read_ahead=False) as stream:
        for block in iter(partial(stream.read, 8 << 20), b""):
            checksum = zlib.crc32(block, checksum)
    return f"{checksum:08x}"
