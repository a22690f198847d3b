"""Masked copies, in scratch space, of stored files that hold what has become secret since."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from uuid import uuid4

import msgspec
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from pipeline.history.frames import scan, write_part
from pipeline.history.state_folders import State, StateWriter
from pipeline.history.tables import CAUSES, STATE_TABLES
from pipeline.report.format import Manifest, Secrets
from pipeline.report.tables import DOCUMENTS, LEAVES, PATHS, STATUS_NAMES
from pipeline.secrets.labels import LabelSecrecy, masked_rules, patterns_with_values
from pipeline.secrets.masking import VALUES
from pipeline.secrets.remembered import have_defaults_grown
from pipeline.secrets.stored import StoredSecrecy
from pipeline.support.storage import Location, scratch_folder_of
from pipeline.syntax.patterns import PatternSet

_GROUP_ROWS = 80_000
_OF_A_STATE = (*STATE_TABLES, CAUSES)


class MaskedDate:
    """A date's files. Each is read once, when it is first asked for."""

    def __init__(
        self,
        folder: Location,
        secrets: Secrets,
        manifest: Manifest,
        damage: Callable[[str], Exception],
    ) -> None:
        """`damage` gives the error for a file that cannot be read."""
        self._folder, self._damage = folder, damage
        self._secrets, self._manifest = secrets, manifest
        self._labels = LabelSecrecy.of_date(secrets, manifest)
        lacks_names = manifest.only_deviations and have_defaults_grown(secrets, manifest.secrets)
        self._rows = StoredSecrecy(self._labels.secrecy, manifest.named_arrays(), lacks_names)
        self._copies: dict[str, Location | None] = {}
        self._masked_labels: set[str] = set()
        self._with_values = PatternSet(patterns_with_values(manifest.rules))
        self._suspects: set[str] = set()
        """Those of the rules' patterns that match a leaf which has been masked."""
        self._moves: list[pl.DataFrame] = []
        """What the leaves with a new path add to `paths`, and take from it."""

    def copy_of(self, name: str) -> Location | None:
        """Returns None for a file that holds no secret."""
        if name not in self._copies:
            stored = self._read(name)
            shown = self._labels.mask(self._masked(name, stored), self._masked_labels)
            self._copies[name] = None if shown is stored else _write(shown, self._scratch)
        return self._copies[name]

    def differs(self) -> bool:
        """Looks at the small files first, and stops at the first secret."""
        names = sorted(self._manifest.files, key=lambda name: name.startswith(LEAVES.name))
        return self._rules() is not self._manifest.rules or any(map(self.copy_of, names))

    def manifest(self) -> Manifest:
        for name in self._manifest.files:
            self.copy_of(name)
        labels = sorted({*self._manifest.secrets.labels, *self._masked_labels})
        secrets = msgspec.structs.replace(self._secrets, labels=labels)
        return msgspec.structs.replace(self._manifest, rules=self._rules(), secrets=secrets)

    def _rules(self) -> msgspec.Raw:
        return masked_rules(self._manifest.rules, self._labels, self._suspects)

    def _masked(self, name: str, stored: pa.Table) -> pa.Table:
        if name.startswith(f"{PATHS.name}/"):
            return self._masked_paths(stored)
        shown = self._rows.mask(stored)
        if name.startswith(f"{LEAVES.name}/") and shown is not stored:
            self._note_suspects(stored, shown)
            self._note_moves(stored, shown)
        return shown

    def _note_suspects(self, stored: pa.Table, shown: pa.Table) -> None:
        if not self._with_values.patterns:
            return
        for name in {*VALUES, "expected"}.intersection(stored.column_names):
            changed = stored["path"].filter(pc.not_equal(stored[name], shown[name]))
            self._suspects.update(*map(self._with_values.matching, changed.unique().to_pylist()))

    def _note_moves(self, stored: pa.Table, shown: pa.Table) -> None:
        if pc.any(has_moved := pc.not_equal(stored["path"], shown["path"])).as_py():
            is_drift = pl.col("deviates") & ~pl.col("doc_id").is_in(self._not_judged)
            counts = {name: pl.col("status") == name for name in STATUS_NAMES}
            counts |= {"deviations": pl.col("deviates"), "drift": is_drift}
            for rows, sign in ((stored, -1), (shown, 1)):
                sums = {name: sign * flag.sum().cast(pl.Int64) for name, flag in counts.items()}
                moved = pl.DataFrame(rows.filter(has_moved))
                self._moves.append(moved.group_by("path").agg(**sums))

    def _masked_paths(self, stored: pa.Table) -> pa.Table:
        """Each document numbers its own elements, so their counts follow the leaves."""
        if self._manifest.own_arrays is None or self._manifest.named_arrays():
            for name in self._files_of(LEAVES.name):
                self.copy_of(name)
        if not self._moves:
            return self._rows.mask(stored)
        parts = [pl.DataFrame(stored), *(moves[stored.column_names] for moves in self._moves)]
        sums = pl.concat(parts, how="vertical_relaxed").group_by("path", maintain_order=True).sum()
        counted = sums.filter(pl.sum_horizontal(STATUS_NAMES) > 0)
        return self._rows.mask(counted.to_arrow().cast(stored.schema))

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
            raise self._damage(name) from None
        try:
            return _table_in(content)
        except (pa.ArrowException, OSError):
            raise self._damage(name) from None

    @cached_property
    def _scratch(self) -> Location:
        return scratch_folder_of(self)


class StateSecrecy:
    """Masks a stored state of the history. `manifests` are the nearest to it."""

    def __init__(self, secrets: Secrets, manifests: Sequence[Manifest]) -> None:
        self._labels = LabelSecrecy.of_date(secrets, manifests[0])
        arrays = (array for manifest in manifests for array in manifest.named_arrays())
        lacks_names = any(have_defaults_grown(secrets, manifest.secrets) for manifest in manifests)
        self._rows = StoredSecrecy(self._labels.secrecy, arrays, lacks_names)

    def finds_any(self, state: State) -> bool:
        tables = (self._stored(file) for table in _OF_A_STATE for file in state.files_of(table))
        return any(self._masked(stored) is not stored for stored in tables)

    def write_masked(self, state: State, out: StateWriter) -> None:
        for table in _OF_A_STATE:
            for file in state.files_of(table):
                write_part(out, table, pl.DataFrame(self._masked(self._stored(file))))

    def _stored(self, file: Location) -> pa.Table:
        words = pl.col(pl.Categorical)
        return scan(file).with_columns(words.cast(pl.String)).collect().to_arrow()

    def _masked(self, stored: pa.Table) -> pa.Table:
        return self._labels.mask(self._rows.mask(stored), set())


def _table_in(content: bytes) -> pa.Table:
    return pq.ParquetFile(pa.BufferReader(content)).read()


def _write(table: pa.Table, folder: Location) -> Location:
    file = folder / f"{uuid4().hex}.parquet"
    pq.write_table(table, file.path, _GROUP_ROWS, compression="zstd", store_schema=False)
    return file
