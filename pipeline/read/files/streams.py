"""Streams of Arrow batches: the one way by which rows come in, from a file, a table or a frame."""

from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.base.errors import TransientError, UsageError, type_of
from pipeline.base.options import ArrowStream
from pipeline.read.files.arrow_layouts import with_usual_layouts
from pipeline.read.files.arrow_rows import TEXT_TYPES, chunk_of, json_bytes_a_byte
from pipeline.read.files.units import BATCH_BYTES, BATCH_RECORDS, Chunk, Format, Slice, evenly
from pipeline.read.records.addresses import Wanted

Mend = Callable[[pa.Field], pa.Field]
"""Returns the type that a column should be read as, or raises a `UsageError`."""

_BYTES_A_COLUMN = 8 << 10
"""Nulls take room too, so a very wide table needs larger chunks to get a thousand rows in one."""
_ROWS_A_PIECE = 1024
_UNFIT = (ValueError, TypeError, OverflowError, NotImplementedError)


class Stream(Format):
    """Rows that are no file. They cannot be sliced, and are read by the run's own process."""

    name = "stream"
    extensions = ()
    is_text = False
    is_file = False

    def __init__(self, opener: Callable[[], ArrowStream], mend: Mend | None = None) -> None:
        self._opener, self._mend = opener, mend or (lambda field: field)

    def read(self, slice_: Slice, wanted: Wanted) -> Iterator[Chunk]:
        source = slice_.file.location.shown

        def as_read(field: pa.Field) -> pa.Field:
            return self._mend(field) if wanted.has(field.name) else field

        return chunks_of(_pieces(self._opener, as_read, source), wanted, source)


def chunks_of(
    pieces: Iterable[pa.RecordBatch], wanted: Wanted, source: str, *, keep_in_arrow: bool = True
) -> Iterator[Chunk]:
    for batch in _of_usual_size(with_usual_layouts(pieces, wanted)):
        yield chunk_of(batch, wanted, source, keep_in_arrow=keep_in_arrow)


def usual_bytes(schema: pa.Schema) -> int:
    """Returns how many bytes of such rows make a chunk."""
    columns = sum(map(_leaf_count, schema.types))
    return max(BATCH_BYTES // json_bytes_a_byte(schema), _BYTES_A_COLUMN * columns)


def decoded_size(batch: pa.RecordBatch) -> int:
    size: int = batch.nbytes
    for column in dictionaries(batch):
        lengths = pc.binary_length(column.dictionary).take(column.indices)
        size += pc.sum(lengths, min_count=0).as_py() - column.dictionary.nbytes
    return size


def dictionaries(batch: pa.RecordBatch) -> list[pa.Array]:
    """Parquet gives a column of strings that was written from a dictionary as one again."""
    types = enumerate(batch.schema.types)
    coded = (
        index
        for index, type_ in types
        if pa.types.is_dictionary(type_) and type_.value_type in TEXT_TYPES
    )
    return [batch[index] for index in coded]


def _of_usual_size(pieces: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Gathers small pieces, and cuts what turns out larger."""
    pending: list[pa.RecordBatch] = []
    size = rows = most_bytes = 0

    def gathered() -> Iterator[pa.RecordBatch]:
        batch = pa.concat_batches(pending) if len(pending) > 1 else pending[0]
        starts = evenly(rows, max(size // most_bytes, 1))
        return (batch[start:stop] for start, stop in pairwise([*starts, rows]))

    for piece in filter(len, pieces):
        most_bytes = most_bytes or usual_bytes(piece.schema)
        pending.append(piece)
        size, rows = size + decoded_size(piece), rows + len(piece)
        if size >= most_bytes or rows >= BATCH_RECORDS:
            yield from gathered()
            pending, size, rows = [], 0, 0
    if pending:
        yield from gathered()


def _leaf_count(type_: pa.DataType) -> int:
    return sum(_leaf_count(type_.field(index).type) for index in range(type_.num_fields)) or 1


def _pieces(
    opener: Callable[[], ArrowStream], as_read: Mend, source: str
) -> Iterator[pa.RecordBatch]:
    """A frame comes as one batch, however large. So it is cut before anything is copied."""
    reader, rows = None, 0
    try:
        # Through Arrow's C interface, a reader's error would lose its type.
        given, kind = opener(), pa.RecordBatchReader
        with given if isinstance(given, kind) else kind.from_stream(given) as reader:
            kept = [index for index, field in enumerate(reader.schema) if not _is_row_number(field)]
            fields = [as_read(reader.schema[index]) for index in kept]
            for batch in reader:
                for start in range(0, len(batch), _ROWS_A_PIECE):
                    yield _cast_to(fields, batch.select(kept).slice(start, _ROWS_A_PIECE))
                rows += len(batch)
    except UsageError:
        raise
    except Exception as error:
        if reader is None and isinstance(error, _UNFIT):
            raise UsageError(
                f"cannot read {source} as a table in Arrow ({type(error).__name__}); give any"
                " column of dicts, of mixed types or of other Python objects as text"
            ) from error
        place = f" past row {rows:,}" if rows else ""
        raise TransientError(f"cannot read {source}{place}: {type_of(error)}") from error


def _cast_to(fields: list[pa.Field], batch: pa.RecordBatch) -> pa.RecordBatch:
    """Leaves the other columns alone, as a cast can fail even to the same type."""
    for index, field in enumerate(fields):
        if field.type != batch[index].type:
            batch = batch.set_column(index, field, batch[index].cast(field.type))
    return batch


def _is_row_number(field: pa.Field) -> bool:
    """Once rows have been picked out of a pandas frame, its index comes along as a column."""
    return bool(field.name == "__index_level_0__" and pa.types.is_integer(field.type))
