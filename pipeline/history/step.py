"""One step of the history: the state so far and one date give the next state.

It goes by partitions of the devices. In one, a row has a `device` number in place of an id.
"""

from collections.abc import Iterator, Sequence
from itertools import chain, repeat
from typing import Any

import polars as pl

from pipeline.history import leaves, problems
from pipeline.history.changes import Inputs, Night, changes_of
from pipeline.history.clustering import cluster, new_problems
from pipeline.history.devices import (
    IS_COMPARED,
    named_devices,
    next_devices,
    presences,
    with_unproven,
)
from pipeline.history.frames import (
    Partitions,
    Scratch,
    no_rows,
    scan,
    state_frames,
    write,
    write_part,
)
from pipeline.history.kinds import sort_into_kinds
from pipeline.history.old_reports.migration import ids_in, with_inherited_ids
from pipeline.history.overview import Overview
from pipeline.history.proof import Policy
from pipeline.history.snapshot import Run, Snapshot
from pipeline.history.standing import Standing
from pipeline.history.state_folders import State, StateWriter
from pipeline.history.tables import (
    CAUSES,
    DEVICES,
    DRIFT,
    EPISODES,
    FOLLOWERS,
    FORMER,
    LIFECYCLES,
    OPEN_ROWS,
    PROBLEMS,
    TOTALS,
)
from pipeline.report.tables import Table
from pipeline.support.storage import Location

_LARGE_FILE = 1 << 20


class Step:
    def __init__(
        self,
        earlier: State | None,
        run: Run,
        snapshot: Snapshot,
        pruned: State | None,
        scratch: Location,
    ) -> None:
        """The first date of a history has no `earlier` state.

        `snapshot` has the dates of this history that are still there, and `pruned` is what was kept
        of the others.
        """
        self._earlier, self._run, self._snapshot, self._pruned = earlier, run, snapshot, pruned
        self._manifest, self._scratch = run.require_whole(), Scratch(scratch)
        self._before: dict[str, Any] = next(
            next(state_frames(earlier, TOTALS)).iter_rows(named=True), {}
        )
        self._policy = Policy(run, self._manifest, self._before.get("arrays"))

        counts = self._manifest.counts
        tonight = counts.documents + counts.deviations + (counts.waived or 0)
        before = earlier.rows(DEVICES) + earlier.rows(DRIFT) if earlier else 0
        layout = Partitions.for_rows(max(tonight, before), self._scratch)
        tables = named_devices(run, self._manifest), state_frames(earlier, DEVICES)
        both = [layout.dealt(frames, keeps_ids=True) for frames in tables]
        self._devices = layout.like(
            next_devices(named, known, run.run_date, self._manifest)
            for named, known in zip(*both, strict=True)
        )

    def take(self, out: StateWriter, inherited: Sequence[tuple[Location, str]]) -> None:
        """`inherited` are the files whose ids it has to keep, with their checksums."""
        devices, run_date = self._devices, self._run.run_date
        changes, out.inherits = self._changes(), bool(inherited)

        known = pl.concat(state_frames(self._earlier, LIFECYCLES))
        former = devices.like(self._numbered(self._dealt(self._earlier, FORMER)))
        assigned = self._assigned(changes, former, known, inherited)
        opened = new_problems(assigned, devices, known["problem_id"], run_date)
        rollouts = pl.concat(rows.filter(cause="target")["problem_id"] for rows in (known, opened))

        lifecycles, overview = problems.Lifecycles(self._scratch), Overview(self._scratch, rollouts)
        left, in_rollouts, closed = devices.like(), devices.like(), devices.like()
        parts = zip(
            devices,
            map(problems.with_problems, changes.drain(), assigned.drain(), repeat(opened)),
            former.drain(),
            strict=True,
        )
        for number, (its_devices, drift, its_former) in enumerate(parts):
            its_devices, drift = with_unproven(its_devices, drift), _with_ids(drift, its_devices)
            write_part(out, DEVICES, its_devices)
            write_part(out, DRIFT, drift)
            lifecycles.add(drift)
            overview.add(its_devices, drift)
            left.add(number, problems.former_deviations(its_former, drift, run_date))
            in_rollouts.add(number, problems.standing_in_rollouts(drift, rollouts))
            closed.add(number, problems.closed_episodes(drift, run_date))

        known = lifecycles.next(known, opened.drop("bundle"), run_date)
        still_known = (problems.still_known(rows, known, run_date) for rows in left)
        write(out, FORMER, map(_with_ids, still_known, devices.columns("doc_id")))
        paths = overview.paths(known)
        for followers in self._followers(in_rollouts, known, paths):
            write_part(out, FOLLOWERS, followers)
            overview.add_followers(followers)
        told = overview.problems(paths, run_date)
        others = known.join(told, "problem_id", "anti").sort("problem_id")
        write_part(out, PROBLEMS, pl.concat([told, others], how="diagonal"))
        self._write_episodes(closed, out)
        write_part(out, TOTALS, pl.DataFrame([overview.counts() | self._notes()]))

    def standing(self) -> Standing:
        """Takes only as much of the step as it needs to count the devices."""
        parts = map(with_unproven, self._devices, self._changes())
        return Standing.of(row for part in parts for row in presences(part))

    def _changes(self) -> Partitions:
        devices, run = self._devices, self._run
        carried = devices.dealt(state_frames(self._earlier, OPEN_ROWS, leaves.IS_OPEN_OR_WAIVED))
        was_open = leaves.among(map(_hashes, carried.columns("id", "path")), len(carried))
        tonight = devices.dealt(leaves.tonights_leaves(run, was_open))
        met = devices.dealt(leaves.expectations_met(run, was_open))
        new = map(
            _new_deviations,
            devices.columns("id", "doc_id", "presence", "seen_before"),
            tonight.columns("id", "path", "deviates"),
            carried.columns("id", "path"),
        )
        looked_back, dates_with_every_leaf = leaves.look_back(devices.like(new), self._snapshot)
        last_pruned = self._pruned.run_date if self._pruned else None
        night = Night(run, self._manifest, self._policy, dates_with_every_leaf, last_pruned)
        earlier = carried, looked_back, self._dealt(self._pruned, CAUSES)
        inputs = [self._numbered(rows, are_new=True) for rows in (tonight, met)]
        inputs += map(self._numbered, earlier)
        return devices.like(
            changes_of(its_devices, Inputs(*its_inputs), night)
            for its_devices, *its_inputs in zip(devices, *inputs, strict=True)
        )

    def _assigned(
        self,
        changes: Partitions,
        former: Partitions,
        known: pl.DataFrame,
        inherited: Sequence[tuple[Location, str]],
    ) -> Partitions:
        devices, has_peers = self._devices, self._manifest.peers is not None
        unsettled = sort_into_kinds(changes, former, known, self._run.run_date, has_peers=has_peers)
        assigned = cluster(unsettled, devices)
        if inherited:
            ids = self._numbered(devices.dealt(ids_in(inherited)), are_new=True)
            assigned = map(with_inherited_ids, assigned, changes, ids)
        return devices.like(assigned)

    def _followers(
        self, in_rollouts: Partitions, known: pl.DataFrame, paths: pl.DataFrame
    ) -> Iterator[pl.DataFrame]:
        live = known.filter(problems.may_reopen(self._run.run_date), cause="target")["problem_id"]
        if live.is_empty():
            yield no_rows(FOLLOWERS)
            return
        before = self._numbered(self._dealt(self._earlier, FOLLOWERS))
        at_once, ids = self._followed_at_once(paths), self._devices.columns("doc_id")
        for devices, standing, *others in zip(ids, in_rollouts, before, at_once, strict=True):
            yield _with_ids(problems.followers_of(standing, others, live), devices)

    def _followed_at_once(self, paths: pl.DataFrame) -> Iterator[pl.DataFrame]:
        """Yields the devices that met a rollout's target on the night that it moved.

        They never deviate, so only the leaves of this date and the one before can tell of them.
        """
        devices, run = self._devices, self._run
        targets = (
            paths.filter("is_rollout", "has_one_target", pl.col("closed").is_null())
            .group_by(pl.col("path").cast(pl.String), "target_value")
            .agg(pl.col("problem_id").max())
        )
        before = [earlier for earlier in self._snapshot.runs if earlier.run_date < run.run_date]
        if len(targets) and before:
            with leaves.unless_damaged(self._snapshot):
                if not before[-1].require_whole().only_deviations:
                    had_it = devices.dealt(leaves.with_targets(before[-1], targets, if_met=False))
                    meet_it = devices.dealt(leaves.with_targets(run, targets, if_met=True))
                    seen = devices.columns("id", "device", "seen_before")
                    return (
                        now.join(then, now.columns, "anti").join(
                            ids.filter(seen_before=before[-1].run_date), "id"
                        )
                        for now, then, ids in zip(meet_it, had_it, seen, strict=True)
                    )
        return self._numbered(self._dealt(None, FOLLOWERS))

    def _write_episodes(self, closed: Partitions, out: StateWriter) -> None:
        """Adds tonight's to those of the month so far, of which large files are only copied."""
        earlier, small = self._earlier, []
        if earlier and earlier.run_date.replace(day=1) == self._run.run_date.replace(day=1):
            for file, facts in earlier.facts_of(EPISODES).items():
                if facts.size < _LARGE_FILE:
                    small.append(file)
                else:
                    out.add(EPISODES, facts.rows, file.read())
        write(out, EPISODES, chain((scan(file).collect() for file in small), closed))

    def _notes(self) -> dict[str, object]:
        manifest, run_date = self._manifest, self._run.run_date
        may_miss_a_move = manifest.only_deviations or self._before.get("only_deviations")
        return {
            "history_start": self._before.get("history_start", run_date),
            "previous_run_date": self._earlier.run_date if self._earlier else None,
            "rules_changed": self._before.get("rules_hash") not in (None, manifest.rules_hash),
            "rules_hash": manifest.rules_hash,
            "arrays": self._policy.arrays,
            "only_deviations": manifest.only_deviations,
            "last_thinned": run_date if may_miss_a_move else self._before.get("last_thinned"),
        }

    def _dealt(self, state: State | None, table: Table) -> Partitions:
        return self._devices.dealt(state_frames(state, table))

    def _numbered(self, table: Partitions, *, are_new: bool = False) -> Iterator[pl.DataFrame]:
        """Unless rows `are_new`, those of a device that has been forgotten drop out here."""
        numbers = self._devices.columns("id", "device", "was_known")
        for rows, devices in zip(table.drain(), numbers, strict=True):
            if rows.is_empty():
                yield rows.drop("id").hstack([devices["device"].clear()])
                continue
            devices = devices if are_new else devices.filter("was_known")
            number = rows[["id"]].join(devices, "id", "left", maintain_order="left")["device"]
            rows = rows.drop("id").with_columns(number)
            yield rows.drop_nulls("device") if number.has_nulls() else rows


def _with_ids(rows: pl.DataFrame, devices: pl.DataFrame) -> pl.DataFrame:
    return rows.with_columns(devices["doc_id"][rows["device"]])


def _new_deviations(
    devices: pl.DataFrame, tonight: pl.DataFrame, carried: pl.DataFrame
) -> pl.DataFrame:
    """Returns those that the state has no row for, of devices that were `seen_before`."""
    known = devices.filter(IS_COMPARED).drop_nulls("seen_before")
    rows = tonight.filter("deviates") if len(known) else tonight.clear()
    rows = rows.select("id", hash=leaves.LEAF_HASH)
    rows = rows.filter(~pl.col("hash").is_in(_hashes(carried).implode()))
    return rows.join(known, "id")["hash", "doc_id", "seen_before"]


def _hashes(rows: pl.DataFrame) -> pl.Series:
    return rows.select(leaves.LEAF_HASH).to_series()
