"""One step of the history: the state so far and one date give the next state.

The step takes a partition of the devices at a time, where a `device` number stands for each id.
"""

from collections.abc import Iterator, Sequence
from itertools import chain, repeat
from typing import Any

import polars as pl

from pipeline.history import leaves, problems, tables
from pipeline.history.changes import NightContext, PartitionInputs, compute_changes
from pipeline.history.clustering import cluster_deviations, open_problems
from pipeline.history.devices import (
    IS_COMPARED,
    count_presences,
    read_devices,
    update_devices,
    with_unproven,
)
from pipeline.history.frames import (
    Partitions,
    Scratch,
    empty_frame,
    read_state_table,
    scan,
    write_partition,
    write_table,
)
from pipeline.history.kinds import assign_kinds
from pipeline.history.old_reports.migration import read_problem_ids, with_inherited_ids
from pipeline.history.overview import Overview
from pipeline.history.proof import ManifestRules
from pipeline.history.snapshot import Run, Snapshot
from pipeline.history.standing import Standing
from pipeline.history.state_folders import State, StateWriter
from pipeline.report.tables import Table
from pipeline.support.storage import Location

_MIN_BYTES_TO_COPY = 1 << 20


class Step:
    def __init__(
        self,
        earlier: State | None,
        run: Run,
        snapshot: Snapshot,
        pruned: State | None,
        scratch: Location,
    ) -> None:
        """Reads the devices. The first date of a history has no `earlier` state.

        `snapshot` has the dates of this history that are still there, and `pruned` is what was kept
        of the others.
        """
        self._earlier, self._run, self._snapshot, self._pruned = earlier, run, snapshot, pruned
        self._manifest, self._scratch = run.require_intact(), Scratch(scratch)
        totals = next(read_state_table(earlier, tables.TOTALS))
        self._last_totals: dict[str, Any] = next(totals.iter_rows(named=True), {})
        self._rules = ManifestRules(run, self._manifest, self._last_totals.get("arrays"))

        counts = self._manifest.counts
        tonight = counts.documents + counts.deviations + (counts.waived or 0)
        before = earlier.rows(tables.DEVICES) + earlier.rows(tables.DRIFT) if earlier else 0
        layout = Partitions.for_rows(max(tonight, before), self._scratch)
        sources = read_devices(run, self._manifest), read_state_table(earlier, tables.DEVICES)
        both = [layout.partition_like(frames, keep_doc_id=True) for frames in sources]
        self._devices = layout.new_like(
            update_devices(listed, known, run.run_date, self._manifest)
            for listed, known in zip(*both, strict=True)
        )

    def write_state(self, out: StateWriter, inherited: Sequence[tuple[Location, str]]) -> None:
        """Takes the step. `inherited` has the files, with checksums, whose problem ids it keeps."""
        devices, run_date = self._devices, self._run.run_date
        changes, out.inherits = self._compute_changes(), bool(inherited)

        known = pl.concat(read_state_table(self._earlier, tables.LIFECYCLES))
        former = devices.new_like(self._read_numbered(self._earlier, tables.FORMER))
        assigned = self._assign_problems(changes, former, known, inherited)
        opened = open_problems(assigned, devices, known["problem_id"], run_date)
        rollouts = pl.concat(rows.filter(cause="target")["problem_id"] for rows in (known, opened))

        lifecycles, overview = problems.Lifecycles(self._scratch), Overview(self._scratch, rollouts)
        left, progress, closed = devices.new_like(), devices.new_like(), devices.new_like()
        partitions = zip(
            devices,
            map(problems.with_problems, changes.drain(), assigned.drain(), repeat(opened)),
            former.drain(),
            strict=True,
        )
        for number, (its_devices, drift, its_former) in enumerate(partitions):
            its_devices = with_unproven(its_devices, drift)
            drift = _with_doc_ids(drift, its_devices)
            write_partition(out, tables.DEVICES, its_devices)
            write_partition(out, tables.DRIFT, drift)
            lifecycles.add(drift)
            overview.add(its_devices, drift)
            left.add(number, problems.update_former(its_former, drift, run_date))
            progress.add(number, problems.rollout_progress(drift, rollouts))
            closed.add(number, problems.closed_episodes(drift, run_date))

        known = lifecycles.advance(known, opened.drop("bundle"), run_date)
        unexpired = (problems.expire_former(rows, known, run_date) for rows in left)
        write_table(out, tables.FORMER, map(_with_doc_ids, unexpired, devices.columns("doc_id")))
        paths = overview.paths(known)
        for followers in self._find_followers(progress, known, paths):
            write_partition(out, tables.FOLLOWERS, followers)
            overview.add_followers(followers)
        ranked = overview.problems(paths, run_date)
        others = known.join(ranked, "problem_id", "anti").sort("problem_id")
        write_partition(out, tables.PROBLEMS, pl.concat([ranked, others], how="diagonal"))
        self._write_episodes(closed, out)
        write_partition(out, tables.TOTALS, pl.DataFrame([overview.counts() | self._run_facts()]))

    def standing(self) -> Standing:
        """Takes only as much of the step as it needs to count the devices."""
        partitions = map(with_unproven, self._devices, self._compute_changes())
        return Standing.of(row for rows in partitions for row in count_presences(rows))

    def _compute_changes(self) -> Partitions:
        devices, run = self._devices, self._run
        stored = read_state_table(self._earlier, tables.CARRIED_DRIFT, leaves.IS_OPEN_OR_WAIVED)
        carried = devices.partition_like(stored)
        was_open = leaves.bloom_filter(map(_hashes, carried.columns("id", "path")), len(carried))
        tonight = devices.partition_like(leaves.read_leaves(run, was_open))
        met = devices.partition_like(leaves.read_expectations_met(run, was_open))
        new = map(
            _new_deviations,
            devices.columns("id", "doc_id", "presence", "seen_before"),
            tonight.columns("id", "path", "deviates"),
            carried.columns("id", "path"),
        )
        last_values, dates_with_every_leaf = leaves.read_last_values(
            devices.new_like(new), self._snapshot
        )
        last_pruned = self._pruned.run_date if self._pruned else None
        night = NightContext(run, self._manifest, self._rules, dates_with_every_leaf, last_pruned)
        inputs = [self._number_devices(rows, are_new=True) for rows in (tonight, met)]
        inputs += map(self._number_devices, (carried, last_values))
        inputs.append(self._read_numbered(self._pruned, tables.CAUSES))
        return devices.new_like(
            compute_changes(its_devices, PartitionInputs(*its_inputs), night)
            for its_devices, *its_inputs in zip(devices, *inputs, strict=True)
        )

    def _assign_problems(
        self,
        changes: Partitions,
        former: Partitions,
        known: pl.DataFrame,
        inherited: Sequence[tuple[Location, str]],
    ) -> Partitions:
        devices, has_peers = self._devices, self._manifest.peers is not None
        candidates = assign_kinds(changes, former, known, self._run.run_date, has_peers=has_peers)
        assigned = cluster_deviations(candidates, devices)
        if inherited:
            old_ids = devices.partition_like(read_problem_ids(inherited))
            ids = self._number_devices(old_ids, are_new=True)
            assigned = map(with_inherited_ids, assigned, changes, ids)
        return devices.new_like(assigned)

    def _find_followers(
        self, progress: Partitions, known: pl.DataFrame, paths: pl.DataFrame
    ) -> Iterator[pl.DataFrame]:
        live = known.filter(problems.may_reopen(self._run.run_date), cause="target")["problem_id"]
        if live.is_empty():
            yield empty_frame(tables.FOLLOWERS)
            return
        before = self._read_numbered(self._earlier, tables.FOLLOWERS)
        instant, ids = self._find_instant_followers(paths), self._devices.columns("doc_id")
        for devices, its_progress, *others in zip(ids, progress, before, instant, strict=True):
            yield _with_doc_ids(problems.find_followers(its_progress, others, live), devices)

    def _find_instant_followers(self, paths: pl.DataFrame) -> Iterator[pl.DataFrame]:
        """Yields the devices that met a rollout's target on the night that it moved.

        They never deviate, so only the leaves of this date and the one before show them.
        """
        devices, run = self._devices, self._run
        targets = (
            paths.filter("is_rollout", "has_one_target", pl.col("closed").is_null())
            .group_by(pl.col("path").cast(pl.String), "target_value")
            .agg(pl.col("problem_id").max())
        )
        before = [earlier for earlier in self._snapshot.runs if earlier.run_date < run.run_date]
        if len(targets) and before:
            with leaves.skip_if_damaged(self._snapshot):
                if not before[-1].require_intact().only_deviations:
                    had_target = leaves.find_target_holders(before[-1], targets, only_met=False)
                    meets_target = leaves.find_target_holders(run, targets, only_met=True)
                    holders = map(devices.partition_like, (had_target, meets_target))
                    seen = devices.columns("id", "device", "seen_before")
                    return (
                        now.join(then, now.columns, "anti").join(
                            ids.filter(seen_before=before[-1].run_date), "id"
                        )
                        for then, now, ids in zip(*holders, seen, strict=True)
                    )
        return self._read_numbered(None, tables.FOLLOWERS)

    def _write_episodes(self, closed: Partitions, out: StateWriter) -> None:
        """Adds tonight's episodes to those of the month so far. Large files are only copied."""
        earlier, small = self._earlier, []
        if earlier and earlier.run_date.replace(day=1) == self._run.run_date.replace(day=1):
            for file, info in earlier.file_infos(tables.EPISODES).items():
                if info.size < _MIN_BYTES_TO_COPY:
                    small.append(file)
                else:
                    out.add(tables.EPISODES, info.rows, file.read())
        write_table(out, tables.EPISODES, chain((scan(file).collect() for file in small), closed))

    def _run_facts(self) -> dict[str, object]:
        manifest, run_date = self._manifest, self._run.run_date
        may_miss_a_move = manifest.only_deviations or self._last_totals.get("only_deviations")
        return {
            "history_start": self._last_totals.get("history_start", run_date),
            "previous_run_date": self._earlier.run_date if self._earlier else None,
            "rules_changed": self._last_totals.get("rules_hash") not in (None, manifest.rules_hash),
            "rules_hash": manifest.rules_hash,
            "arrays": self._rules.arrays,
            "only_deviations": manifest.only_deviations,
            "last_thinned": run_date if may_miss_a_move else self._last_totals.get("last_thinned"),
        }

    def _read_numbered(self, state: State | None, table: Table) -> Iterator[pl.DataFrame]:
        return self._number_devices(self._devices.partition_like(read_state_table(state, table)))

    def _number_devices(
        self, table: Partitions, *, are_new: bool = False
    ) -> Iterator[pl.DataFrame]:
        """Replaces `id` by `device`. Unless `are_new`, rows of expired devices drop out."""
        numbers = self._devices.columns("id", "device", "was_known")
        for rows, devices in zip(table.drain(), numbers, strict=True):
            if rows.is_empty():
                yield rows.drop("id").hstack([devices["device"].clear()])
                continue
            devices = devices if are_new else devices.filter("was_known")
            number = rows[["id"]].join(devices, "id", "left", maintain_order="left")["device"]
            rows = rows.drop("id").with_columns(number)
            yield rows.drop_nulls("device") if number.has_nulls() else rows


def _with_doc_ids(rows: pl.DataFrame, devices: pl.DataFrame) -> pl.DataFrame:
    return rows.with_columns(devices["doc_id"][rows["device"]])


def _new_deviations(
    devices: pl.DataFrame, tonight: pl.DataFrame, carried: pl.DataFrame
) -> pl.DataFrame:
    """Returns the deviations with no row in the state, of devices that were `seen_before`."""
    known = devices.filter(IS_COMPARED).drop_nulls("seen_before")
    rows = tonight.filter("deviates") if len(known) else tonight.clear()
    rows = rows.select("id", hash=leaves.LEAF_HASH)
    rows = rows.filter(~pl.col("hash").is_in(_hashes(carried).implode()))
    return rows.join(known, "id")["hash", "doc_id", "seen_before"]


def _hashes(rows: pl.DataFrame) -> pl.Series:
    return rows.select(leaves.LEAF_HASH).to_series()
