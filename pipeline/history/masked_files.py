"""Masked copies, in scratch space, of stored files that hold what has become secret since."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from uuid import uuid4

import msgspec
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from pipeline.history.frames import scan, write_partition
from pipeline.history.state_folders import State, StateWriter
from pipeline.history.tables import CAUSES, STATE_TABLES
from pipeline.report.format import Manifest, Secrets
from pipeline.report.tables import DOCUMENTS, LEAVES, PATHS, STATUS_NAMES
from pipeline.secrets.labels import LabelSecrecy, mask_rules, patterns_with_values
from pipeline.secrets.masking import VALUE_COLUMNS
from pipeline.secrets.remembered import have_defaults_grown
from pipeline.secrets.stored import StoredSecrecy
from pipeline.support.storage import Location, make_scratch_folder
from pipeline.syntax.patterns import PatternSet

_ROW_GROUP_SIZE = 80_000
_STATE_TABLES = (*STATE_TABLES, CAUSES)


class MaskedDate:
    """Masks a date's files. Each is read once, when it is first asked for."""

    def __init__(
        self,
        folder: Location,
        secrets: Secrets,
        manifest: Manifest,
        make_error: Callable[[str], Exception],
    ) -> None:
        """`make_error` gives the error for a file that cannot be read."""
        self._folder, self._make_error = folder, make_error
        self._secrets, self._manifest = secrets, manifest
        self._labels = LabelSecrecy.of_date(secrets, manifest)
        lacks_names = manifest.only_deviations and have_defaults_grown(secrets, manifest.secrets)
        self._secrecy = StoredSecrecy(self._labels.secrecy, manifest.named_arrays(), lacks_names)
        self._copies: dict[str, Location | None] = {}
        self._masked_labels: set[str] = set()
        self._with_values = PatternSet(patterns_with_values(manifest.rules))
        self._masked_patterns: set[str] = set()
        """The rules' patterns that match a leaf which has been masked."""
        self._path_deltas: list[pl.DataFrame] = []
        """How the counts in `paths` change, as masking gives some leaves a new path."""

    def copy_of(self, name: str) -> Location | None:
        """Returns the masked copy of a file, or None if the file holds no secret."""
        if name not in self._copies:
            stored = self._read(name)
            masked = self._labels.mask(self._mask(name, stored), self._masked_labels)
            self._copies[name] = None if masked is stored else _write(masked, self._scratch)
        return self._copies[name]

    def holds_secrets(self) -> bool:
        """Whether masking changes the date. Small files go first, and the first secret ends it."""
        names = sorted(self._manifest.files, key=lambda name: name.startswith(LEAVES.name))
        return self._masked_rules() is not self._manifest.rules or any(map(self.copy_of, names))

    def manifest(self) -> Manifest:
        for name in self._manifest.files:
            self.copy_of(name)
        labels = sorted({*self._manifest.secrets.labels, *self._masked_labels})
        secrets = msgspec.structs.replace(self._secrets, labels=labels)
        return msgspec.structs.replace(self._manifest, rules=self._masked_rules(), secrets=secrets)

    def _masked_rules(self) -> msgspec.Raw:
        return mask_rules(self._manifest.rules, self._labels, self._masked_patterns)

    def _mask(self, name: str, stored: pa.Table) -> pa.Table:
        if name.startswith(f"{PATHS.name}/"):
            return self._mask_paths(stored)
        masked = self._secrecy.mask(stored)
        if name.startswith(f"{LEAVES.name}/") and masked is not stored:
            self._note_masked_patterns(stored, masked)
            self._note_path_deltas(stored, masked)
        return masked

    def _note_masked_patterns(self, stored: pa.Table, masked: pa.Table) -> None:
        if not self._with_values.patterns:
            return
        for name in {*VALUE_COLUMNS, "expected"}.intersection(stored.column_names):
            changed = stored["path"].filter(pc.not_equal(stored[name], masked[name]))
            self._masked_patterns.update(
                *map(self._with_values.matching, changed.unique().to_pylist())
            )

    def _note_path_deltas(self, stored: pa.Table, masked: pa.Table) -> None:
        if pc.any(has_moved := pc.not_equal(stored["path"], masked["path"])).as_py():
            is_drift = pl.col("deviates") & ~pl.col("doc_id").is_in(self._not_judged)
            counts = {name: pl.col("status") == name for name in STATUS_NAMES}
            counts |= {"deviations": pl.col("deviates"), "drift": is_drift}
            for rows, sign in ((stored, -1), (masked, 1)):
                sums = {name: sign * flag.sum().cast(pl.Int64) for name, flag in counts.items()}
                moved = pl.DataFrame(rows.filter(has_moved))
                self._path_deltas.append(moved.group_by("path").agg(**sums))

    def _mask_paths(self, stored: pa.Table) -> pa.Table:
        """Masks `paths`. Each document numbers its own elements, so counts follow the leaves."""
        if self._manifest.own_arrays is None or self._manifest.named_arrays():
            for name in self._files_of(LEAVES.name):
                self.copy_of(name)
        if not self._path_deltas:
            return self._secrecy.mask(stored)
        frames = [
            pl.DataFrame(stored),
            *(deltas[stored.column_names] for deltas in self._path_deltas),
        ]
        sums = pl.concat(frames, how="vertical_relaxed").group_by("path", maintain_order=True).sum()
        counted = sums.filter(pl.sum_horizontal(STATUS_NAMES) > 0)
        return self._secrecy.mask(counted.to_arrow().cast(stored.schema))

    @cached_property
    def _not_judged(self) -> list[str]:
        tables = (pl.DataFrame(self._read(name)) for name in self._files_of(DOCUMENTS.name))
        return [
            doc_id
            for rows in tables
            if "presence" in rows
            for doc_id in rows.filter(pl.col("presence") != "compared")["doc_id"]
        ]

    def _files_of(self, table: str) -> Iterator[str]:
        return (name for name in self._manifest.files if name.startswith(f"{table}/"))

    def _read(self, name: str) -> pa.Table:
        try:
            content = (self._folder / name).read()
        except FileNotFoundError:
            raise self._make_error(name) from None
        try:
            return pq.ParquetFile(pa.BufferReader(content)).read()
        except (pa.ArrowException, OSError):
            raise self._make_error(name) from None

    @cached_property
    def _scratch(self) -> Location:
        return make_scratch_folder(self)


class StateMasker:
    """Masks a stored state of the history. `manifests` are those of the dates nearest to it."""

    def __init__(self, secrets: Secrets, manifests: Sequence[Manifest]) -> None:
        self._labels = LabelSecrecy.of_date(secrets, manifests[0])
        arrays = (array for manifest in manifests for array in manifest.named_arrays())
        lacks_names = any(have_defaults_grown(secrets, manifest.secrets) for manifest in manifests)
        self._secrecy = StoredSecrecy(self._labels.secrecy, arrays, lacks_names)

    def finds_secrets(self, state: State) -> bool:
        tables = (self._read(file) for table in _STATE_TABLES for file in state.files_of(table))
        return any(self._mask(stored) is not stored for stored in tables)

    def write_masked(self, state: State, out: StateWriter) -> None:
        for table in _STATE_TABLES:
            for file in state.files_of(table):
                write_partition(out, table, pl.DataFrame(self._mask(self._read(file))))

    def _read(self, file: Location) -> pa.Table:
        return scan(file).with_columns(pl.col(pl.Categorical).cast(pl.String)).collect().to_arrow()

    def _mask(self, stored: pa.Table) -> pa.Table:
        return self._labels.mask(self._secrecy.mask(stored), set())


def _write(table: pa.Table, folder: Location) -> Location:
    file = folder / f"{uuid4().hex}.parquet"
    pq.write_table(table, file.path, _ROW_GROUP_SIZE, compression="zstd", store_schema=False)
    return file
