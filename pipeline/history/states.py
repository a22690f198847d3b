"""Finds the state of each date among a report's folders, and works out those that are not there.

A state's key is a hash of its run and of the key before it, so a rerun or a backfill changes the
keys of all later states. No folder can be stale: it is either the wanted one or unused. So writers
need no lock, and one that is killed leaves nothing that could mislead.

The key of a masked date's state also covers the secrets, so the state is rebuilt when they grow.
Each date is searched for secrets once, and the result is noted in an empty file.
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import date
from functools import cache, cached_property, partial
from tempfile import TemporaryDirectory

from pipeline.history.old_reports import old_files
from pipeline.history.snapshot import Run, Snapshot, map_requests
from pipeline.history.standing import Standing
from pipeline.history.state_folders import (
    MARKER,
    State,
    StateName,
    StateOrigin,
    StateWriter,
    read_state,
)
from pipeline.history.tables import DRIFT, TOTALS, VERSION
from pipeline.report.format import HISTORY, DamagedDateError
from pipeline.support.storage import Location, make_scratch_folder, remove_files

Progress = Callable[[int, int], None]
"""A callback after each step, with the number of steps done and the number in all."""

_NOTE = re.compile(r"(clean|exposed)\.[0-9a-f]+\.[0-9a-f]+")


class History:
    """The states of a snapshot. Missing ones are built into `folder`, else into scratch space."""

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
        self.runs = {run.run_date: run for run in snapshot.runs}
        self.built_dates: list[date] = []
        self._folders = defaultdict[StateName, dict[Location, list[str]]](dict)
        """The folders of each state, finished or not, with the names of their files."""
        self._read_state = cache(read_state)
        self._intact: dict[StateName, State] = {}
        self._list_folders(snapshot.report / HISTORY, snapshot.history_files)
        if folder not in (None, snapshot.report / HISTORY):
            self._list_folders(folder, folder.files_below())

    @cached_property
    def pruned(self) -> StateName | None:
        """The state that `prune` kept. It cannot be rebuilt, so any secret in it is masked."""
        name = self._stored_pruned
        if name is None or self.snapshot.noted_exposure(_digest(name)) is False:
            return name
        with suppress(DamagedDateError):
            masked = name._replace(key=f"{name.key}-{self.snapshot.fingerprint}")
            name = masked if self._store_masked(self.state(name), masked) else name
            self._write_note(_digest(name), is_exposed=False)
        return name

    @cached_property
    def steps(self) -> dict[date, StateName]:
        return {day: name for day, (name, _) in self._plan.items()}

    def is_pruned(self, run_date: date) -> bool:
        return self._stored_pruned is not None and run_date <= self._stored_pruned.run_date

    def _stands_alone(self, run_date: date) -> bool:
        """Whether a date is compared with no other, and no other with it."""
        manifest = self.runs[run_date].manifest if run_date in self.runs else None
        return self.is_pruned(run_date) or bool(manifest and manifest.numbered_ids)

    def steps_up_to(self, step: StateName) -> list[StateName]:
        """Returns the unpruned steps that went into a state, oldest first, ending with its own."""
        if self._stands_alone(step.run_date):
            return [step]
        dates = (day for day in self.steps if day <= step.run_date and not self._stands_alone(day))
        return [self.steps[day] for day in dates]

    def last_before(self, run_date: date) -> StateName | None:
        """Returns the state of the dates before this one, or else that of the pruned dates."""
        earlier = (day for day in self.steps if day < run_date and not self._stands_alone(day))
        return max((self.steps[day] for day in earlier), default=self.pruned)

    def state(self, name: StateName, *, check_files: bool = True) -> State:
        """Returns a state, built if need be. Unless `check_files`, it need only look intact."""
        if state := self._find_stored(name, check_files=check_files):
            return state
        return self._migrate(name) if name.kind == "pruned" else self._build(name)

    def standing(self) -> Standing:
        """Returns the counts of devices on the snapshot's last date."""
        from pipeline.history.frames import read_state_table

        state = self.state(self.steps[max(self.steps)], check_files=False)
        return Standing.from_totals(next(read_state_table(state, TOTALS)).row(0, named=True))

    def build_missing(self, *, check_files: bool) -> None:
        """Works out every step that is missing or damaged."""
        self.read_markers(self.steps.values())
        # The newest comes first, so that those before it are worked out on the way.
        for step in reversed(self.steps.values()):
            self.state(step, check_files=check_files)
        if self.pruned and (check_files or not self._folders[self.pruned]):
            self.state(self.pruned)

    def read_markers(self, names: Iterable[StateName]) -> None:
        """Reads the states' markers into the cache, many at once if they are in a bucket."""
        wanted = [(folder, name.run_date) for name in names for folder in self._folders[name]]
        map_requests(self.snapshot.report, lambda one: self._read_state(*one), wanted)

    def store_pruned_before(self, first_kept: date) -> None:
        """Stores what this date and later ones need of earlier dates, so those can be pruned."""
        from pipeline.history.pruning import write_pruned

        last = self.last_before(first_kept)
        if last is None or last == self.pruned:
            return
        state, kept = self.state(last), []
        for day, step in self.steps.items():
            if day >= first_kept and not self._stands_alone(day):
                with suppress(DamagedDateError):
                    kept.append(self.state(step))
        name = last._replace(kind="pruned")
        self._write_note(_digest(name), is_exposed=False)
        self._store(name, state.marker.origin, lambda out: write_pruned(state, kept, out))

    def size_of(self, run_date: date) -> int:
        """Returns the bytes of a date's state or, if that is not stored, of the date itself."""
        if run_date not in self.runs:
            return 0
        for name in [name for name in self._folders if name[:2] == ("step", run_date)]:
            if state := self._find_stored(name, check_files=False):
                return state.size
        run = self.runs[run_date]
        entries = ((run.folder / name).entry() for name in run.files)
        return sum(entry.size or 0 for entry in entries if entry)

    def note_secrets(self) -> None:
        """Notes which dates hold secrets, so that nobody has to read them for that again."""
        for run in self.runs.values():
            if run.may_be_exposed and run.is_exposed is not None:
                self._write_note(run.digest, run.is_exposed)

    def unused_folders(self) -> Iterator[Location]:
        """Yields the folders that no date needs. `prune` may still be writing a later state.

        Two runs at once may both have stored a state. Both then keep the same copy.
        """
        wanted = set(self.steps.values())
        for name, folders in list(self._folders.items()):
            if name.kind == "pruned" and name >= (self._stored_pruned or name):
                wanted.add(name)
            if name not in wanted:
                is_needed = name.kind == "step" and self.has_pending_ids(name.run_date)
                yield from () if is_needed else folders
            elif len(folders) > 1 and (state := self._find_stored(name)):
                for folder in folders:
                    is_spare = folder.path > state.folder.path or MARKER in folders[folder]
                    if is_spare and folder != state.folder:
                        yield folder

    def has_pending_ids(self, run_date: date) -> bool:
        """Whether a date's inherited problem ids are so far only in an outdated state."""
        step = self.steps.get(run_date)
        return bool(step and not self.is_stored(step) and self._inherited_files(run_date))

    def is_stored(self, *names: StateName | None) -> bool:
        """Whether the report itself has these states, or all that it needs if none is given."""
        states = (
            self._find_stored(name, check_files=name.kind == "pruned")
            for name in filter(None, names or (self.pruned, *self.steps.values()))
        )
        folder = (self.snapshot.report / HISTORY).path
        return all(state and state.folder.path.rpartition("/")[0] == folder for state in states)

    def _list_folders(self, root: Location, files: Iterable[str]) -> None:
        names_in = defaultdict(list)
        for folder, _, name in (file.partition("/") for file in files):
            names_in[folder].append(name)
        for folder in sorted(names_in):
            if name_ := StateName.parse(folder):
                self._folders[name_][root / folder] = names_in[folder]

    @cached_property
    def _stored_pruned(self) -> StateName | None:
        """The last pruned state. No marker means unfinished, or damaged if its date is gone."""
        found = [
            (name, MARKER in names)
            for name, folders in self._folders.items()
            for names in folders.values()
            if name.kind == "pruned"
        ]
        old = self.snapshot.old_files
        found += [(file.state, file.is_marker) for file in old if file.state.kind == "pruned"]
        first = min(self.runs, default=date.max)
        ranked = [
            (name.run_date, is_whole, name)
            for name, is_whole in found
            if is_whole or name.run_date < first
        ]
        return max(ranked)[-1] if ranked else None

    @cached_property
    def _plan(self) -> dict[date, tuple[StateName, StateOrigin]]:
        """The state that each date needs."""
        plan, last = {}, self.pruned
        for day, run in self.runs.items():
            is_alone = self._stands_alone(day)
            origin = self._origin_of(run, None if is_alone or last is None else last.key)
            plan[day] = _step_name(day, origin), origin
            last = last if is_alone else plan[day][0]
        return plan

    def _origin_of(self, run: Run, follows: str | None) -> StateOrigin:
        run_id = run.manifest.run_id if run.manifest else None
        under_secrets = StateOrigin(run_id, follows, self.snapshot.fingerprint)
        if run.is_exposed:
            return under_secrets
        # For a damaged date, only its stored state shows which run it was, and if it held a secret.
        for name in list(self._folders) if run.is_exposed is None else ():
            if name[:2] == ("step", run.run_date) and (state := self._find_stored(name)):
                stored = state.marker.origin
                if stored.follows == follows and run_id in (None, stored.run_id):
                    return under_secrets if self._store_masked(state, None) else stored
        return StateOrigin(run_id, follows)

    def _find_stored(self, name: StateName, *, check_files: bool = True) -> State | None:
        """Returns the first stored copy of a state that is intact."""
        if name in self._intact:
            return self._intact[name]
        for folder, names in self._folders[name].items():
            if state := self._read_state(folder, name.run_date):
                if not check_files and state.looks_intact(names):
                    return state
                if check_files and state.is_intact():
                    return self._intact.setdefault(name, state)
        return None

    def _build(self, wanted: StateName) -> State:
        """Goes back to the latest state that is whole, and takes each step from there."""
        from pipeline.history.step import Step

        steps = self.steps_up_to(wanted)
        start, state = len(steps) - 1, None
        while start and not (state := self._find_stored(steps[start - 1])):
            start -= 1
        pruned = None
        if self.pruned and not self._stands_alone(wanted.run_date):
            pruned = self._find_stored(self.pruned) if state else self.state(self.pruned)
        state = state or pruned
        snapshot = replace(self.snapshot, runs=tuple(self.runs[step.run_date] for step in steps))
        for done, name in enumerate(steps[start:], start=1):
            with TemporaryDirectory(dir=self._scratch.path) as scratch:
                step = Step(state, self.runs[name.run_date], snapshot, pruned, Location.of(scratch))
                write = partial(step.write_state, inherited=self._inherited_files(name.run_date))
                state = self._store(name, self._plan[name.run_date][1], write)
            self.built_dates.append(name.run_date)
            self._progress(done, len(steps) - start)
        return self._intact[wanted]

    def _inherited_files(self, run_date: date) -> list[tuple[Location, str]]:
        """Returns the files of drift, with their checksums, that have an earlier release's ids."""
        for name in [name for name in self._folders if name[:2] == ("step", run_date)]:
            for folder in self._folders[name]:
                state = self._read_state(folder, run_date)
                if state and (state.marker.inherits or state.marker.version < VERSION):
                    files = state.file_infos(DRIFT).items()
                    return [(file, info.checksum) for file, info in files if file.entry()]
        for old in self.snapshot.old_files:
            if (old.state.kind, old.state.run_date, old.table) == ("step", run_date, DRIFT.name):
                return [(self.snapshot.report / HISTORY / old.name, old.checksum)]
        return []

    def _migrate(self, name: StateName) -> State:
        """Returns what a release before 0.11 kept of the pruned dates, if that is intact."""
        from pipeline.history.old_reports.migration import migrate_pruned

        with suppress(FileNotFoundError):
            return self._store(name, StateOrigin(), partial(migrate_pruned, self.snapshot, name))
        folder, day = self.snapshot.report / HISTORY, name.run_date
        lost = f"the files {folder}/pruned.*, kept of the dates up to {day}, are damaged"
        remedy = "restore them, or remove them to start the history after that date"
        raise DamagedDateError(day, f"{lost}; {remedy}")

    def _store_masked(self, state: State, name: StateName | None) -> bool:
        """Returns whether a state holds a secret. If so, stores a masked copy under the name."""
        from pipeline.history.masked_files import StateMasker

        manifests = [run.manifest for run in self.snapshot.runs if run.manifest]
        secrecy = StateMasker(self.snapshot.secrets, manifests) if manifests else None
        if secrecy is None or not secrecy.finds_secrets(state):
            return False
        if name:
            self._store(name, StateOrigin(), lambda out: secrecy.write_masked(state, out))
        return True

    def _store(
        self, name: StateName, origin: StateOrigin, write: Callable[[StateWriter], None]
    ) -> State:
        with TemporaryDirectory(dir=self._scratch.path) as scratch:
            write(out := StateWriter(Location.of(scratch)))
            state = self._intact[name] = out.store(name, origin, self._folder or self._scratch)
        self._folders[name][state.folder] = [*state.marker.files, MARKER]
        return state

    def _write_note(self, digest: str, is_exposed: bool) -> None:
        name = self.snapshot.note_name(digest, is_exposed)
        if self._folder and name not in self.snapshot.history_files:
            (note := self._scratch / name).fs.touch(note.path)
            note.move_to(self._folder / name)

    @cached_property
    def _scratch(self) -> Location:
        return make_scratch_folder(self, within=self._given_scratch)


def sweep_history(report: Location) -> None:
    """Removes what reruns, backfills, `prune` and upgrades have left unused."""
    folder = report / HISTORY
    # In this order: whatever a run has stored by now, the snapshot has that run or a later one.
    names = folder.names()
    history = History(snapshot := Snapshot.of(report))
    unused = {one.path for one in history.unused_folders()}
    for name in (name for name in names if (folder / name).path in unused):
        (folder / name).remove_folder()
    digests = [run.digest for run in snapshot.runs]
    digests += [_digest(history.pruned)] if history.pruned else []
    notes = {snapshot.note_name(digest, found) for digest in digests for found in (True, False)}
    files = [name for name in names if _NOTE.fullmatch(name) and name not in notes]
    if (old := old_files(names)) and history.is_stored(history.pruned):
        needed = {day for day in history.steps if history.has_pending_ids(day)}
        files += [file.name for file in old if file.state.run_date not in needed]
    remove_files(folder / name for name in files)


def _step_name(run_date: date, origin: StateOrigin) -> StateName:
    text = f"{VERSION} {run_date} {origin.run_id} {origin.follows} {origin.secrets}"
    return StateName("step", run_date, hashlib.sha256(text.encode()).hexdigest()[:16])


def _digest(pruned: StateName) -> str:
    """Returns what stands for a pruned state in the note of whether it holds a secret."""
    return hashlib.sha256(str(pruned).encode()).hexdigest()[:32]
