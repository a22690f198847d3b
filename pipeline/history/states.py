"""Finds the state of each date among a report's files, and works out those that are not there.

A state is named after the runs that went into it, so a rerun or a backfill changes the names of all
later states. No file is ever changed, and none can be stale: it is either the wanted one or unused.
So writers need no lock, and one that is killed leaves nothing that could mislead.

A state that took in a masked date is named after the secrets too, so when those grow it is worked
out again. Whether a date holds any is looked into once, and noted in an empty file.
"""

import hashlib
import re
import time
from collections.abc import Callable, Container
from dataclasses import replace
from datetime import date
from functools import cached_property

from pipeline.base.report_format import HISTORY, DamagedDateError
from pipeline.base.storage import Location, remove, scratch_folder_of
from pipeline.history.snapshot import Run, Snapshot
from pipeline.history.state_files import STATE_FILE, Name, StateFiles
from pipeline.history.step import next_state, pruned_state
from pipeline.history.tables import COLUMNS, VERSION, Notes, State
from pipeline.report.database import ReportFiles, open_database

Progress = Callable[[int, int], None]
"""Is called before each step with the steps done and those to do in all."""

_NOTE = re.compile(r"(clean|exposed)\.[0-9a-f]+\.[0-9a-f]+")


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
        self._progress = progress or (lambda *_: None)
        self._files = StateFiles()
        self._files.add(snapshot.report / HISTORY, snapshot.history_files)
        if folder not in (None, snapshot.report / HISTORY):
            self._files.add(folder, folder.names())
        self.runs = {run.run_date: run for run in snapshot.runs}
        self._stored_pruned = self._latest_pruned()
        self.pruned = self._stored_pruned and self._without_secrets(self._stored_pruned)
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
        """Returns a file that has been held to its checksum."""
        return self._files.find(name, table) or self._work_out(name)[table]

    def complete(self, *, check_files: bool) -> None:
        """Works out every step that has a file missing or, if asked, damaged."""
        # The newest comes first, so that those before it are worked out on the way.
        for step in reversed(self.steps.values()):
            is_listed = all((step, table) in self._files.listed for table in COLUMNS)
            if not (self._stored(step) if check_files else is_listed):
                self._work_out(step)
        if self.pruned and check_files:
            self._pruned_state(self.pruned)

    def carry_into(self, first_kept: date) -> None:
        """Stores what this date takes over from those before it, so that they can be pruned."""
        last = self.last_before(first_kept)
        later = (day for day in self.runs if day >= first_kept and not self.is_pruned(day))
        run = next((self.runs[day] for day in later if self.runs[day].manifest), None)
        if last is None or last == self.pruned or run is None or run.manifest is None:
            return
        state = self._stored(last) or self._work_out(last)
        files = pruned_state(state, run, run.manifest, self.snapshot, self._scratch)
        name = last._replace(kind="pruned", parent=_later_than(self.pruned))
        self._note(name.digest, is_exposed=False)
        self._keep(name, files)

    def take_over(self, earlier: "History", same_rows: Container[str]) -> None:
        """Copies the states of runs that `scrub` has replaced by others with the `same_rows`.

        Working them out again would give the same, except where that needs a date which is pruned.
        """
        if (self.pruned, list(self.runs)) != (earlier.pruned, list(earlier.runs)):
            return
        for day, step in self.steps.items():
            run = self.runs[day]
            is_scrubbed = run.manifest is not None and run.manifest.run_id in same_rows
            if run.digest != earlier.runs[day].digest and not is_scrubbed:
                return
            if step != earlier.steps[day] and (state := earlier._stored(earlier.steps[day])):
                copies = {table: state[table].copy_to(self._scratch / table) for table in state}
                self._keep(step, copies)

    def note_secrets(self) -> None:
        """Notes which dates hold secrets, so that nobody has to read them for that again."""
        for run in self.runs.values():
            if run.may_be_exposed and run.is_exposed is not None:
                self._note(run.digest, run.is_exposed)

    def in_use(self) -> set[Location]:
        """Returns the files that count, or that may soon: `prune` may be writing a newer state."""
        pruned = {name for name, _ in self._files.listed if name.kind == "pruned"}
        latest = {name for name in pruned if name >= (self._stored_pruned or name)}
        return self._files.of_states({*self.steps.values(), *latest})

    def _latest_pruned(self) -> Name | None:
        """`notes` is written last, so a state without it is unfinished: unless its date is gone."""
        files = [(name, table) for name, table in self._files.listed if name.kind == "pruned"]
        finished = [name for name, table in files if table == "notes"]
        damaged = [name for name, _ in files if all(day > name.run_date for day in self.runs)]
        return max(finished or damaged, default=None)

    def _names(self) -> dict[date, Name]:
        stored = {name[:3]: name for name, _ in self._files.listed}
        steps, last = {}, self.pruned
        for day, run in self.runs.items():
            before = None if self.stands_alone(day) else last
            parent, secrets = (before.key, before.secrets) if before else (0, "")
            step = Name("step", day, parent, parent ^ _hash_of(run), secrets)
            # A run whose manifest is damaged is taken to be the one that the history went by.
            step = step if run.manifest else stored.get(step[:3], step)
            # Of a damaged date, the stored state has to tell whether it held a secret.
            if run.is_exposed or (run.is_exposed is None and self._masked(step)):
                step = step._replace(secrets=self.snapshot.fingerprint)
            steps[day], last = step, last if self.stands_alone(day) else step
        return steps

    def _without_secrets(self, pruned: Name) -> Name:
        """What `prune` kept cannot be worked out again, so it is masked as it is."""
        if self.snapshot.verdict_on(pruned.digest) is False or not self._stored(pruned):
            return pruned
        if files := self._masked(pruned):
            pruned = pruned._replace(parent=_later_than(pruned), secrets=self.snapshot.fingerprint)
            self._keep(pruned, files)
        self._note(pruned.digest, is_exposed=False)
        return pruned

    def _masked(self, name: Name) -> State | None:
        """Returns a masked copy of a stored state, unless it holds no secret."""
        from pipeline.history.masked_files import masked_state

        manifests = [run.manifest for run in self.snapshot.runs if run.manifest]
        if not (manifests and (state := self._stored(name))):
            return None
        return masked_state(state, self.snapshot.secrets, manifests, self._scratch)

    def _note(self, digest: str, is_exposed: bool) -> None:
        name = self.snapshot.note_of(digest, is_exposed)
        if self._folder and name not in self.snapshot.history_files:
            (note := self._scratch / name).fs.touch(note.path)
            note.move_to(self._folder / name)

    def _stored(self, name: Name) -> State | None:
        files = {table: file for table in COLUMNS if (file := self._files.find(name, table))}
        may_be_older = name.kind == "pruned" and "notes" in files and len(files) < len(COLUMNS)
        wanted = self._notes_in(files["notes"]).tables if may_be_older else list(COLUMNS)
        return files if all(table in files for table in wanted) else None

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
        return self._files.keep(name, files, self._folder or self._scratch)

    @cached_property
    def _scratch(self) -> Location:
        return scratch_folder_of(self, within=self._given_scratch)


def sweep(report: Location) -> None:
    """Removes the states that reruns, backfills and `prune` have left unused."""
    folder = report / HISTORY
    # In this order: whatever a run has stored by now, the snapshot has that run or a later one.
    names = [name for name in folder.names() if STATE_FILE.fullmatch(name) or _NOTE.fullmatch(name)]
    history = History(snapshot := Snapshot.of(report))
    digests = [each.digest for each in (*snapshot.runs, history.pruned) if each]
    notes = {snapshot.note_of(digest, found) for digest in digests for found in (True, False)}
    remove({folder / name for name in names if name not in notes} - history.in_use())


def _later_than(pruned: Name | None) -> int:
    return max(time.time_ns() // 1000, pruned.parent + 1 if pruned else 0)


def _hash_of(run: Run) -> int:
    text = f"{VERSION} {run.run_date} {run.digest}"
    return int(hashlib.md5(text.encode(), usedforsecurity=False).hexdigest()[:15], 16)
