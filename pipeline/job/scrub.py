"""Writes the dates again that hold what has become secret since they ran."""

from collections.abc import Callable
from dataclasses import replace
from datetime import date

import msgspec

from pipeline.base.errors import TransientError
from pipeline.base.report_format import MANIFEST, DamagedDateError, read_manifest
from pipeline.base.storage import Location
from pipeline.history.snapshot import Run, Snapshot
from pipeline.job.upkeep import refresh
from pipeline.publish.stores import store_at
from pipeline.publish.stores.store import Store


def scrub(report: Location, tell: Callable[[date, list[str]], None], *, dry_run: bool) -> None:
    """Tells each date, once it is done, with the tables that held secrets.

    A damaged date cannot be vouched for. It is raised, but only after all the others.
    """
    snapshot, store = Snapshot.of(report), store_at(report)
    damage = []
    # Each is a new `Run`, whose copies go when it does. Scratch space then holds one date.
    for run in map(replace, snapshot.runs):
        try:
            if changed := _holding_secrets(run):
                if not dry_run:
                    _publish_masked(run, store)
                tell(run.run_date, changed)
        except DamagedDateError as error:
            if run.manifest and read_manifest(report, run.run_date) != run.manifest:
                raise TransientError(f"{report} changed while it was read; try again") from None
            damage.append(error)
    if not dry_run:
        # Killed runs have left their input, and a killed scrub the files that it had replaced.
        store.sweep()
        refresh(store)
    if damage:
        raise damage[0]


def _holding_secrets(run: Run) -> list[str]:
    if run.manifest is None:
        raise run.damage(MANIFEST)
    if not run.may_be_exposed:
        return []
    tables = [table for table in run.tables if any(map(run.masked.copy_of, run.files_of(table)))]
    return tables + ["manifest"] * (run.masked.manifest().rules != run.manifest.rules)


def _publish_masked(run: Run, store: Store) -> None:
    """It is published as a rerun is, with new names for its files."""
    manifest, names = run.masked.manifest(), []
    with store.draft(run.run_date, shared=False) as draft:
        for number, name in enumerate(run.files):
            names.append(draft.file_named(name.partition("/")[0], number))
            run.file(name).copy_to(draft.folder / names[-1])
        masked = msgspec.structs.replace(manifest, run_id=draft.run_id, files=names)
        store.publish(draft, masked, instead_of=manifest.run_id)
