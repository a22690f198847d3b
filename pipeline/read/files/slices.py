"""Cuts the input into work of even size: slices of large files, and bundles of small ones."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise

import pyarrow as pa

from pipeline.base.errors import TransientError
from pipeline.base.storage import redact
from pipeline.read.files.units import InputFile, Slice


def cut(files: Sequence[InputFile], weight: int, workers: int) -> Iterator[list[Slice]]:
    """Yields the slices of each task, which together have about this `weight`."""
    bundle: list[Slice] = []
    gathered = 0
    for file in files:
        if bundle and gathered + file.weight > weight:
            yield bundle
            bundle, gathered = [], 0
        starts = [0]
        if file.weight > weight and file.doc_id is None:
            with reading(file):
                starts = file.format.slice_starts(file, -(-file.weight // weight), workers)
        if len(starts) > 1:
            for start, stop in pairwise([*starts, None]):
                yield [Slice(file, start or 0, stop)]
        else:
            bundle.append(Slice(file))
            gathered += file.weight
    if bundle:
        yield bundle


@contextmanager
def reading(file: InputFile) -> Iterator[None]:
    """A file that is unreadable or cut short may be an export that is not finished yet."""
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        cause = getattr(error, "strerror", None) or error
        raise TransientError(redact(f"cannot read {file.location}: {cause}")) from None
