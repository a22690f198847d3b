"""Parses YAML, for documents and settings alike, and keeps every number as it was written.

The parser gives only the structure. What a plain scalar means is decided here, as the versions of
YAML disagree about it.

>>> YamlText("{mode: 0640, lit: yes}", "1.1").documents()
[{'mode': 416, 'lit': True}]
>>> text = YamlText("{lit: yes, vpc: !Ref main}", None)
>>> text.documents(), text.ambiguous_lines
([{'lit': 'yes', 'vpc': '!Ref main'}], [1])
"""

import json
import re
from collections.abc import Iterator
from functools import cached_property, lru_cache
from typing import Any, Literal, cast

from pipeline.syntax.values import MAX_DEPTH, MAX_RECORD_BYTES

VERSIONS = ("1.1", "1.2")
SETTINGS_DIALECT = "settings"
"""The dialect of rules and job files: YAML 1.2, in which a number may also be written `1_000`."""

YamlEvent = dict[str, Any]


class YamlNumber:
    """A number in two spellings: as it was `written` in YAML, and as `json`."""

    def __init__(self, json: str, written: str) -> None:
        self.json, self.written = json, written

    def __repr__(self) -> str:
        return self.json


class YamlError(ValueError):
    """Bad YAML. The message never quotes the text, which may hold secrets."""

    def __init__(
        self,
        problem: str,
        position: str | None = None,
        kind: Literal["syntax", "size", "version"] = "syntax",
    ) -> None:
        super().__init__(f"{problem} ({position})" if position else problem)
        self.problem, self.position, self.kind = problem, position, kind


TOO_DEEP = f"is nested deeper than {MAX_DEPTH}"
_TOO_LARGE = f"is larger than {MAX_RECORD_BYTES >> 20} MiB with its aliases written out"

_LEADING_ZERO = re.compile(r"[-+]?0[0-9]+")
_AMBIGUOUS_OCTAL = (
    "an integer with a leading zero is octal in YAML 1.1 and decimal in 1.2; give --yaml 1.1 if the"
    " file is written as for Ansible or Kubernetes, and else --yaml 1.2, or put it in quotes"
)
_DIRECTIVE = re.compile(r"^%YAML[ \t]+([0-9.]+)", re.MULTILINE)
_PARSER_MESSAGE = re.compile(
    r"YAML parse error: (.*?)(?:: `.*)? at char \d+ (line \d+) (column \d+)"
)
"""Drops the character that the parser may quote after a colon, which could be of a secret."""
_KNOWN_TAG = re.compile(
    r"(?:!!|!?<?tag:yaml\.org,2002:)"
    r"(str|int|float|bool|null|map|seq|merge|timestamp|binary|set|omap|pairs)>?"
)

_NULLS = ("", "~", "null", "Null", "NULL")
_NOT_FINITE = {".nan": "NaN", ".inf": "Infinity", "+.inf": "Infinity", "-.inf": "-Infinity"}
_KEYWORDS: dict[str, object] = {
    **dict.fromkeys(_NULLS),
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
}
_KEYWORDS_OF_1_1 = {
    **dict.fromkeys(("yes", "Yes", "YES", "on", "On", "ON"), True),
    **dict.fromkeys(("no", "No", "NO", "off", "Off", "OFF"), False),
}
_INF_OR_NAN = r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)"
_NUMBERS = {
    "1.2": r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?|0x[0-9a-fA-F]+|0o[0-7]+",
    "1.1": r"[-+]?((\.[0-9][0-9_]*|[0-9][0-9_]*\.[0-9_]*|[1-9][0-9_]*)([eE][-+]?[0-9]+)?"
    r"|0[0-7_]*|0x_*[0-9a-fA-F][0-9a-fA-F_]*|0b_*[01][01_]*)",
    SETTINGS_DIALECT: r"[-+]?((\._*[0-9][0-9_]*|[0-9][0-9_]*(\.[0-9_]*)?)([eE][-+]?[0-9]+)?"
    r"|0x_*[0-9a-fA-F][0-9a-fA-F_]*|0o_*[0-7][0-7_]*|0b_*[01][01_]*)",
}
_IS_NUMBER = {key: re.compile(f"{one}|{_INF_OR_NAN}").fullmatch for key, one in _NUMBERS.items()}
_DECIMAL = re.compile(r"([-+]?)0*([0-9]*)(?:\.([0-9]*))?([eE][-+]?[0-9]+)?")
_MAX_NON_DECIMAL_LENGTH = 1024
"""A longer number stays a string: it is far beyond a double, and slow to turn into decimal."""


@lru_cache(maxsize=4096)
def _resolve_scalar(text: str, version: str) -> object:
    """Returns the value of a plain scalar. Dates and `12:30` are strings in every version."""
    if text in _KEYWORDS:
        return _KEYWORDS[text]
    if version == "1.1" and text in _KEYWORDS_OF_1_1:
        return _KEYWORDS_OF_1_1[text]
    if not _IS_NUMBER[version](text):
        return text
    digits = text.replace("_", "")
    is_octal = version == "1.1" and re.fullmatch(r"[-+]?0[0-7]+", digits)
    if not is_octal and (parts := _DECIMAL.fullmatch(digits)):
        sign, whole, fraction, exponent = parts.groups("")
        return YamlNumber(
            f"{sign.strip('+')}{whole or 0}{fraction and '.'}{fraction}{exponent}", text
        )
    if len(digits) > _MAX_NON_DECIMAL_LENGTH:
        return text
    return YamlNumber(
        _NOT_FINITE.get(digits.lower()) or str(int(digits, 8 if is_octal else 0)), text
    )


class YamlText:
    """Parses a text once. Keys are strings, and an alias shares its anchor's value."""

    def __init__(self, text: str, version: str | None) -> None:
        """The text's own `%YAML` beats `version`. With neither, it is 1.2."""
        if (declared := _DIRECTIVE.search(text)) and (
            declared[1] == "1.1" or version != SETTINGS_DIALECT
        ):
            version = "1.1" if declared[1] == "1.1" else "1.2"
        self._version, self._is_version_assumed = version or "1.2", version is None
        self._anchors: dict[str, tuple[object, int]] = {}
        self._text, self._size = text, 0
        self.ambiguous_lines: list[int] = []
        """If no version was given, the line of each value that YAML 1.1 reads differently."""
        self.unknown_tags: dict[str, int] = {}
        """Each unknown tag and its first line. Such a tag joins its value: see `_attach_tag`."""
        self._events: Iterator[YamlEvent] = (
            event for event in self._parse() if event["type"] != "comment"
        )

    def documents(self) -> list[object]:
        """Returns the documents that are not empty."""
        documents = (self._node(root, depth=0) for root in self._roots())
        return [document for document in documents if document not in (None, "")]

    def _parse(self) -> Iterator[YamlEvent]:
        # The parser loads in a tenth of a second, which a run with no YAML need not pay.
        from pyrs_yaml import YamlParseError, parse_stream

        try:
            return cast(Iterator[YamlEvent], parse_stream(self._text))
        except YamlParseError as error:
            raise to_yaml_error(error) from None

    def _roots(self) -> Iterator[YamlEvent]:
        while (event := next(self._events, None)) is not None:
            if event["type"] == "document_start":
                self._anchors.clear()
                yield next(self._events)

    def _node(self, event: YamlEvent, depth: int, *, is_key: bool = False) -> object:
        kind, anchor, size_before = event["type"], event["anchor"], self._size
        if depth > 2 * MAX_DEPTH:
            raise YamlError(TOO_DEEP, kind="size")
        tag = event["tag"] and self._tag(event)
        if kind == "alias":
            # An unfinished anchor contains its own alias, so the value would nest without end.
            if event["value"] not in self._anchors:
                raise YamlError(TOO_DEEP, kind="size")
            value, size = self._anchors[event["value"]]
        elif kind == "scalar":
            value, size = self._scalar(event, tag, is_key=is_key), len(event["value"]) + 1
        else:
            self._anchors.pop(anchor, None)
            value = (self._mapping if kind == "mapping_start" else self._sequence)(depth + 1)
            size = 1
        if event["tag"] in self.unknown_tags:
            value, size = _attach_tag(value, event["tag"]), size + len(event["tag"])
        self._size += size
        if self._size > MAX_RECORD_BYTES:
            raise YamlError(_TOO_LARGE, kind="size")
        if anchor and kind != "alias":
            self._anchors[anchor] = value, self._size - size_before
        return value

    def _sequence(self, depth: int) -> list[object]:
        return [self._node(event, depth) for event in self._until("sequence_end")]

    def _mapping(self, depth: int) -> dict[str, object]:
        """Reads a mapping. Its own keys beat those from `<<`, and earlier sources beat later."""
        own: dict[str, object] = {}
        merged: dict[str, object] | None = None
        for event in self._until("mapping_end"):
            key = self._node(event, depth, is_key=True)
            value = self._node(next(self._events), depth)
            sources: list[Any] = value if isinstance(value, list) else [value]
            is_merge = key == "<<" and event["style"] == "plain"
            if is_merge and all(isinstance(source, dict) for source in sources):
                if merged is not None:
                    raise YamlError(
                        "found a second <<; list both, as in <<: [*a, *b]", _line(event)
                    )
                merged = {}
                for name, member in (item for source in sources for item in source.items()):
                    merged.setdefault(name, member)
            elif isinstance(key, dict | list):
                raise YamlError("a key is no scalar", _line(event))
            elif (name := self._key(event, key)) in own:
                raise YamlError("found a duplicate key", _line(event))
            else:
                own[name] = value
        return merged | own if merged else own

    def _key(self, event: YamlEvent, value: object) -> str:
        """Returns a key as it was written. The parser gives `~` for an empty one too."""
        if event["type"] == "alias" or event["tag"] in self.unknown_tags:
            text = value.written if isinstance(value, YamlNumber) else value
            return text if isinstance(text, str) else json.dumps(text)
        if event["value"] == "~" and event["style"] == "plain":
            line = self._lines[min(event["line"], len(self._lines) - 1)]
            return "~" if line.startswith("~", event["column"]) else ""
        return str(event["value"])

    @cached_property
    def _lines(self) -> list[str]:
        return [*re.split(r"\r\n?|\n", self._text), ""]

    def _until(self, end: str) -> Iterator[YamlEvent]:
        while (event := next(self._events))["type"] != end:
            yield event

    def _scalar(self, event: YamlEvent, tag: str | None, *, is_key: bool) -> object:
        text: str = event["value"]
        if tag == "null":
            return None
        if tag == "bool":
            return _resolve_scalar(text.lower(), "1.1")
        if tag not in ("int", "float") and (tag or event["style"] != "plain"):
            return text
        value = _resolve_scalar(text, self._version)
        if self._is_version_assumed and not is_key:
            if _LEADING_ZERO.fullmatch(text):
                raise YamlError(_AMBIGUOUS_OCTAL, _line(event), kind="version")
            if repr(value) != repr(_resolve_scalar(text, "1.1")):
                self.ambiguous_lines.append(event["line"] + 1)
        return value

    def _tag(self, event: YamlEvent) -> str:
        if known := _KNOWN_TAG.fullmatch(tag := event["tag"]):
            return known[1]
        if tag != "!":
            self.unknown_tags.setdefault(tag, event["line"] + 1)
        return "str"


def _attach_tag(value: object, tag: str) -> object:
    """Adds a tag to its value. A container keeps its paths, so patterns of secrets still match.

    >>> _attach_tag("a", "!Ref"), _attach_tag(["a"], "!Join"), _attach_tag({"a": "b"}, "!Sub")
    ('!Ref a', ['a', '!Join'], {'a': 'b', '!': '!Sub'})
    """
    if isinstance(value, dict):
        return value | {"!": tag}
    if isinstance(value, list):
        return [*value, tag]
    return f"{tag} {value}" if value else tag


def _line(event: YamlEvent) -> str:
    return f"line {event['line'] + 1}"


def to_yaml_error(error: Exception) -> YamlError:
    """Rewords the parser's error for people. It has no attributes, only its message."""
    if not (parts := _PARSER_MESSAGE.match(str(error))):
        return YamlError("it cannot be parsed")
    if parts[1].startswith("recursion limit"):
        return YamlError(TOO_DEEP, kind="size")
    return YamlError(parts[1], f"{parts[2]}, {parts[3]}")
