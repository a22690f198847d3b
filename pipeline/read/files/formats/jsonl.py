"""JSON Lines: one record a line."""

from collections.abc import Iterator

from pipeline.read.files.text import chunks_of_lines, one_record, read_blocks
from pipeline.read.files.units import Chunk, Format, InputFile, Slice, evenly
from pipeline.read.records.addresses import Wanted
from pipeline.read.records.raw import Members


class JsonLines(Format):
    name = "jsonl"
    extensions = ("jsonl", "ndjson")

    def read(self, slice_: Slice, wanted: Wanted) -> Iterator[Chunk]:
        return chunks_of_lines(read_blocks(slice_), is_piped=slice_.file.is_piped)

    def read_whole(self, file: InputFile, wanted: Wanted) -> Members:
        return one_record(file)

    def slice_starts(self, file: InputFile, count: int, workers: int) -> list[int]:
        return [0] if file.codec else evenly(file.size, count)
