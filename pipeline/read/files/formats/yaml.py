"""YAML 1.2: a file is one record or a list of records, with its numbers as written."""

import json
import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from itertools import islice
from typing import Any

from pipeline.base.errors import RecordError, UsageError
from pipeline.base.vocabulary import MAX_DEPTH, MAX_RECORD_BYTES
from pipeline.read.files.text import chunks_of_lines, read_blocks, whole_text
from pipeline.read.files.units import NOT_ONE_RECORD, TOO_LARGE, Chunk, Format, InputFile, Slice
from pipeline.read.records.addresses import Wanted
from pipeline.read.records.raw import Members, parse_record

Node = Any
"""One of ruamel.yaml, which is imported only when a YAML file is read."""

_TAG = "tag:yaml.org,2002:"
_UNINDENTED = re.compile(rb"^(?!---|[\s#%]).+", re.MULTILINE)
_DECIMAL = re.compile(r"([-+]?)(?=\.?[0-9])0*([0-9]*)(?:\.([0-9]*))?([eE][-+]?[0-9]+)?")
_NOT_FINITE = {".nan": "NaN", ".inf": "Infinity", "+.inf": "Infinity", "-.inf": "-Infinity"}


class Yaml(Format):
    name = "yaml"
    extensions = ("yaml", "yml")
    only_if_given = True
    effort = 30

    def read(self, slice_: Slice, wanted: Wanted) -> Iterator[Chunk]:
        try:
            document = _document(whole_text(slice_.file))
            records = document.value if document and document.id == "sequence" else [document]
            lines = _Json().joined(records, "\n", depth=0) if document else ""
        except RecordError as fault:
            if _may_be_a_list(next(read_blocks(slice_))):
                raise UsageError(
                    f"cannot tell the records of {slice_.file.location} apart: {fault.message}"
                ) from None
            return iter([Chunk(1, 0, [(1, fault.bare())])])
        return chunks_of_lines(iter([lines.encode()]))

    def read_whole(self, file: InputFile, wanted: Wanted) -> Members:
        return parse_yaml_record(whole_text(file))


def parse_yaml_record(content: bytes) -> Members:
    if not (document := _document(content)):
        raise NOT_ONE_RECORD.bare()
    return parse_record(_Json().joined([document], "", depth=0).encode())


def _may_be_a_list(content: bytes) -> bool:
    """Looks for a dash or a bracket at the margin that is not the value of a key above it."""
    is_below_a_key = False
    for line in _UNINDENTED.findall(content.removeprefix(BOM_UTF8)):
        if not line.startswith((b"-", b"[")):
            is_below_a_key = line.partition(b" #")[0].rstrip().endswith(b":")
        elif not is_below_a_key:
            return True
    return False


def _document(content: bytes) -> Node | None:
    """Returns None for a file with nothing but comments."""
    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError

    try:
        found = YAML(typ="safe", pure=True).compose_all(content.decode("utf-8-sig"))
        documents = list(islice((one for one in found if one.value != ""), 2))
    except UnicodeDecodeError as error:
        raise RecordError("invalid_json", "the file is not UTF-8", f"byte {error.start}") from None
    except RecursionError:
        raise _too_deep() from None
    except YAMLError as error:
        # The parser's own words may quote the file.
        mark = getattr(error, "problem_mark", None)
        place = mark and f"line {mark.line + 1}, column {mark.column + 1}"
        raise RecordError("invalid_json", "the file is not YAML", place) from None
    if len(documents) > 1:
        raise RecordError("invalid_record", "the file holds several YAML documents, parted by ---")
    return documents[0] if documents else None


class _Json:
    """Writes nodes as JSON. Each is written once, however many aliases lead to it."""

    def __init__(self) -> None:
        self._written: dict[int, str] = {}
        self._members_of: dict[int, dict[str, Node]] = {}

    def joined(self, nodes: list[Node], separator: str, depth: int) -> str:
        return _within_limit((self._text(node, depth) for node in nodes), separator)

    def _text(self, node: Node, depth: int) -> str:
        if depth > 2 * MAX_DEPTH:
            raise _too_deep()
        if id(node) not in self._written:
            if node.id == "scalar":
                text = _scalar(str(node.tag).removeprefix(_TAG), node.value)
            elif node.id == "sequence":
                text = f"[{self.joined(node.value, ',', depth + 1)}]"
            else:
                members = self._members(node, depth).items()
                texts = (f"{_quoted(key)}:{self._text(value, depth + 1)}" for key, value in members)
                text = f"{{{_within_limit(texts, ',')}}}"
            self._written[id(node)] = text
        return self._written[id(node)]

    def _members(self, mapping: Node, depth: int) -> dict[str, Node]:
        """Its own keys beat those that `<<` merges in, and earlier merges beat later ones."""
        if id(mapping) in self._members_of:
            return self._members_of[id(mapping)]
        if depth > 2 * MAX_DEPTH:
            raise _too_deep()
        own: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for key, value in mapping.value:
            sources = value.value if value.id == "sequence" else [value]
            if key.tag == f"{_TAG}merge" and all(source.id == "mapping" for source in sources):
                for source in sources:
                    merged = self._members(source, depth + 1) | merged
            elif key.id != "scalar" or key.value in own:
                place = f"line {key.start_mark.line + 1}"
                raise RecordError("invalid_json", "a YAML key is repeated, or is no scalar", place)
            else:
                own[key.value] = value
        return self._members_of.setdefault(id(mapping), merged | own)


def _scalar(tag: str, text: str) -> str:
    """Returns a scalar as JSON. What YAML 1.2 takes for no number, as `1_000`, is a string.

    >>> [_scalar("float", text) for text in ("4.20", "+.5", "007", "0x1F", "-.inf", "1_000")]
    ['4.20', '0.5', '7', '31', '-Infinity', '"1_000"']
    """
    if tag == "null":
        return "null"
    if tag == "bool" and text.lower() in ("true", "false"):
        return text.lower()
    if tag in ("int", "float"):
        if parts := _DECIMAL.fullmatch(text):
            sign, whole, fraction, exponent = parts.groups("")
            return f"{sign.strip('+')}{whole or 0}{fraction and '.'}{fraction}{exponent}"
        if re.fullmatch(r"0x[0-9a-fA-F]{1,256}|0o[0-7]{1,256}", text):
            return str(int(text, 0))
        if text.lower() in _NOT_FINITE:
            return _NOT_FINITE[text.lower()]
    return _quoted(text)


def _quoted(text: str) -> str:
    """Half of a surrogate pair, which an escape can make, is left for the JSON parser to refuse."""
    return json.dumps(text, ensure_ascii=False).encode(errors="backslashreplace").decode()


def _within_limit(texts: Iterator[str], separator: str) -> str:
    kept, size = [], 0
    for text in texts:
        kept.append(text)
        if (size := size + len(text) + 1) > MAX_RECORD_BYTES:
            raise RecordError(TOO_LARGE.reason, TOO_LARGE.cause, "as JSON, its aliases written out")
    return separator.join(kept)


def _too_deep() -> RecordError:
    return RecordError("too_large", f"the record is nested deeper than {MAX_DEPTH}")
