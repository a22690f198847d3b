"""A `.json` file: one record, an array of records, or records one after another."""

from collections.abc import Iterator

from pipeline.read.files.json_splitter import as_lines
from pipeline.read.files.text import chunks_of_lines, read_blocks
from pipeline.read.files.units import Chunk, Format, Slice
from pipeline.read.records.addresses import Wanted


class Json(Format):
    name = "json"
    extensions = ("json",)

    def read(self, slice_: Slice, wanted: Wanted) -> Iterator[Chunk]:
        return chunks_of_lines(as_lines(read_blocks(slice_)))
