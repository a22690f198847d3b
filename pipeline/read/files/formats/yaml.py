"""YAML: a file is one record or a list of records, with its numbers as written."""

import re
from codecs import BOM_UTF8
from collections.abc import Iterator

import msgspec

from pipeline.base.errors import RecordError, UsageError
from pipeline.base.yaml_text import TOO_DEEP, YamlError, YamlText
from pipeline.read.files.text import chunks_of_lines, read_blocks, whole_text
from pipeline.read.files.units import NOT_ONE_RECORD, Chunk, Format, InputFile, Slice
from pipeline.read.layout import Layout
from pipeline.read.outcomes import FeedTally
from pipeline.read.records.addresses import Wanted
from pipeline.read.records.raw import Members, parse_record

_UNINDENTED = re.compile(rb"^(?!---|[\s#%]).+", re.MULTILINE)
_JSON = msgspec.json.Encoder(enc_hook=lambda number: msgspec.Raw(number.json))


class _AmbiguousError(RecordError):
    """The file is YAML, but what it means depends on a version that was not given."""


class Yaml(Format):
    name = "yaml"
    extensions = ("yaml", "yml")
    only_if_given = is_for_documents = True
    effort = 10

    def __init__(self, version: str | None = None, tally: FeedTally | None = None) -> None:
        self._version, self._tally = version, tally or FeedTally()

    def for_run(self, layout: Layout, tally: FeedTally) -> "Yaml":
        return Yaml(layout.yaml, tally)

    def read(self, slice_: Slice, wanted: Wanted) -> Iterator[Chunk]:
        file = slice_.file
        try:
            document = self._document(whole_text(file), file.location.shown)
            records = document if isinstance(document, list) else [document]
            lines = b"" if document is None else b"\n".join(map(_as_json, records))
        except RecordError as fault:
            if not isinstance(fault, _AmbiguousError) and _may_be_a_list(next(read_blocks(slice_))):
                raise UsageError(
                    f"cannot tell the records of {file.location} apart: {fault.message}"
                ) from None
            return iter([Chunk(1, 0, [(1, fault.bare())])])
        return chunks_of_lines(iter([lines]))

    def read_whole(self, file: InputFile, wanted: Wanted) -> Members:
        return self.parse_record(whole_text(file), file.location.shown)

    def parse_record(self, content: bytes, source: str) -> Members:
        if (document := self._document(content, source)) is None:
            raise NOT_ONE_RECORD.bare()
        return parse_record(_as_json(document))

    def parse_layer(self, content: bytes, source: str) -> Members:
        """A file with nothing but comments is an empty object."""
        document = self._document(content, source)
        return {} if document is None else parse_record(_as_json(document))

    def _document(self, content: bytes, source: str) -> object:
        """Returns None for a file with nothing but comments."""
        try:
            found = YamlText(content.decode("utf-8-sig"), self._version)
        except UnicodeDecodeError as error:
            place = f"byte {error.start}"
            raise RecordError("invalid_json", "the file is not UTF-8", place) from None
        except YamlError as error:
            if error.kind == "size":
                raise RecordError("too_large", f"the record {error.problem}") from None
            if error.kind == "version":
                raise _AmbiguousError("invalid_record", error.problem, error.place) from None
            cause = f"the file is not YAML: {error.problem}"
            raise RecordError("invalid_json", cause, error.place) from None
        if len(found.documents) > 1:
            cause = "the file holds several YAML documents, parted by ---"
            raise RecordError("invalid_record", cause)
        self._tally.ambiguous_values += len(found.ambiguous_lines)
        self._tally.ambiguous_places += (f"{source}:{line}" for line in found.ambiguous_lines[:1])
        return found.documents[0] if found.documents else None


def _as_json(value: object) -> bytes:
    try:
        return _JSON.encode(value)
    except RecursionError:
        raise RecordError("too_large", f"the record {TOO_DEEP}") from None


def _may_be_a_list(content: bytes) -> bool:
    """Looks for a dash or a bracket at the margin that is not the value of a key above it."""
    is_below_a_key = False
    for line in _UNINDENTED.findall(content.removeprefix(BOM_UTF8)):
        if not line.startswith((b"-", b"[")):
            is_below_a_key = line.partition(b" #")[0].rstrip().endswith(b":")
        elif not is_below_a_key:
            return True
    return False
