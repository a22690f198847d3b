"""Keeps a batch within memory, where its rows far outnumber its bytes.

That happens when many devices share one large target, when expectations demand many rows, and when
a long key stands above many leaves. A step that is about to grow asks for room first.
"""

from collections.abc import Callable, Iterator
from typing import TypeVar

import pyarrow as pa

Result = TypeVar("Result")

MOST_ROWS = 1 << 20
MOST_SHAPE_BYTES = 16 << 20


class NoRoomError(Exception):
    def __init__(self, parts: int = 2) -> None:
        """`parts` is how many the batch should be cut into."""
        super().__init__(parts)
        self.parts = parts


def require_room(needed: int, most: int, pairs: int) -> None:
    """A single pair always has room: it is held to limits of its own."""
    if needed > most and pairs > 1:
        raise NoRoomError(2 * needed // most)


def in_parts(batch: pa.Table, work: Callable[[pa.Table], Result]) -> Iterator[Result]:
    """Yields the result for the whole batch or, if it has no room, for each of its parts."""
    try:
        results = [work(batch)] if len(batch) else []
    except NoRoomError as error:
        rows = -(-len(batch) // error.parts)
    else:
        yield from results
        return
    for start in range(0, len(batch), rows):
        yield from in_parts(batch[start : start + rows], work)
