"""Parses and validates settings, with a message that names every invalid option.

A file may be JSON, YAML or TOML. Numbers stay exact in all three.
"""

import difflib
import json
import tomllib
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from decimal import Decimal
from itertools import chain
from pathlib import PurePosixPath
from typing import Any, cast

from pydantic import BaseModel, ValidationError

from pipeline.rules.options import (
    ArrayNaming,
    Expectation,
    Override,
    Policy,
    RecordOptions,
    Rules,
    Tolerance,
)
from pipeline.rules.spellings import CompareAs, Default, Rewrite
from pipeline.rules.values import MAX_RECORD_ENTRIES, NoLeadingSlashError, WrittenInt
from pipeline.rules.waivers import Waiver
from pipeline.support.errors import RecordError, UsageError
from pipeline.support.storage import Location, translate_s3_errors
from pipeline.syntax import pointers, regexes
from pipeline.syntax.patterns import MAX_PATTERN_LENGTH, REGEX_PREFIX
from pipeline.syntax.yaml_text import SETTINGS_DIALECT, YamlError, YamlNumber, YamlText

_MAX_BYTES = 16 << 20
_MAX_ERRORS_SHOWN = 20
_MAX_NAME_SHOWN = 64
_REGEXES_TOO_LARGE = (
    f"the record's regular expressions do not compile within {regexes.MAX_TOTAL_MIB} MiB together;"
    r" use fewer or shorter repeats, or [^/] in place of \w"
)
_ENTRY_MODELS: dict[str, type[BaseModel]] = {
    "overrides": Override,
    "tolerances": Tolerance,
    "expect": Expectation,
    "arrays": ArrayNaming,
    "waivers": Waiver,
    "compare_as": CompareAs,
    "rewrites": Rewrite,
    "defaults": Default,
}
_MODELS: list[type[BaseModel]] = [Rules, *_ENTRY_MODELS.values()]
_NAMES_IN = {
    model: {field.alias or name for name, field in model.model_fields.items()} for model in _MODELS
}
_NAMES = set[str]().union(*_NAMES_IN.values())
_EXACT_JSON = json.JSONDecoder(parse_float=Decimal, parse_int=Decimal, parse_constant=Decimal)


def parse_file(file: Location, what: str) -> object:
    """Reads and parses a file. `what` names it in messages, as in "rules file"."""
    return parse_content(read_content(file, what), file, what)


def read_content(file: Location, what: str) -> bytes:
    """Reads a file, stopping one byte past the size limit."""
    try:
        with translate_s3_errors(), file.open() as stream:
            return stream.read(_MAX_BYTES + 1)
    except (FileNotFoundError, IsADirectoryError):
        raise UsageError(f"there is no {what} {file}") from None


def parse_content(content: bytes, file: Location, what: str) -> object:
    language, parser = _PARSERS.get(PurePosixPath(file.path).suffix.lower(), _PARSERS[".json"])
    if len(content) > _MAX_BYTES:
        raise UsageError(f"the {what} {file} is larger than {_MAX_BYTES >> 20} MiB")
    if not content.strip():
        raise UsageError(f"the {what} {file} is empty; fill it in, or leave it out")
    try:
        return parser(content.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        cause = f"byte {error.start} is not UTF-8; save the file as UTF-8"
    except ValueError as error:
        cause = str(error)
    except (ArithmeticError, RecursionError):
        cause = "a number or the nesting is far out of range"
    raise UsageError(f"the {what} {file} is not valid {language}: {cause}")


def parse_json(text: str) -> object:
    def to_dict(pairs: list[tuple[str, object]]) -> dict[str, object]:
        for key, uses in Counter(key for key, _ in pairs).items():
            if uses > 1:
                raise ValueError(f'the key "{key}" stands twice in one object')
        return dict(pairs)

    return json.loads(text, parse_float=Decimal, parse_constant=Decimal, object_pairs_hook=to_dict)


def _parse_yaml(text: str) -> object:
    """Parses YAML 1.2, in which `1e-3` is a number and `no` is not a boolean."""
    try:
        parsed = YamlText(text, SETTINGS_DIALECT)
        documents = parsed.documents()
    except YamlError as error:
        if error.kind == "size":
            raise ValueError(f"it {error.problem}") from None
        needs_quotes = any(word in error.problem for word in ("anchor", "expected key", "scalar"))
        hint = "; put text that starts with * or { in quotes" if needs_quotes else ""
        if "escape" in error.problem:
            hint = "; put text with a backslash in single quotes"
        raise ValueError(f"{error}{hint}") from None
    for line in parsed.unknown_tags.values():
        raise ValueError(f"line {line} has an unknown tag; put text that starts with ! in quotes")
    if len(documents) > 1:
        raise ValueError("it holds several documents, parted by ---")
    return _with_exact_numbers(documents[0] if documents else None)


def _with_exact_numbers(value: object) -> object:
    if isinstance(value, dict):
        return {key: _with_exact_numbers(member) for key, member in value.items()}
    if isinstance(value, list):
        return list(map(_with_exact_numbers, value))
    if not isinstance(value, YamlNumber):
        return value
    if "." in value.written or not value.json.removeprefix("-").isdigit():
        return Decimal(value.json)
    number = WrittenInt(value.json)
    number.text = value.written
    return number


_PARSERS: dict[str, tuple[str, Callable[[str], object]]] = {
    ".json": ("JSON", parse_json),
    ".toml": ("TOML", lambda text: tomllib.loads(text, parse_float=Decimal)),
    ".yaml": ("YAML", _parse_yaml),
    ".yml": ("YAML", _parse_yaml),
}


def validate_rules(data: object, origin: str) -> Rules:
    try:
        return Rules.model_validate(data)
    except ValidationError as error:
        errors = [describe_error(detail) + _quote_entry(detail, data) for detail in error.errors()]
        raise validation_error(origin, errors) from None


def merge_expectations(rules: Rules, origin: str) -> Rules:
    """Merges the entries of `expect` that have the same `field`, within one file's rules.

    The merged entry stands at each of their positions, by which `explain` names them.
    """
    errors: list[str] = []

    def merge(prefix: str, policy: Policy) -> Policy:
        by_field: dict[str, Expectation] = {}
        first: dict[str, int] = {}
        for index, entry in enumerate(policy.expect):
            first.setdefault(entry.field, index)
            try:
                by_field[entry.field] = _merge_entries(by_field.get(entry.field, entry), entry)
            except ValueError as error:
                errors.append(
                    f"{prefix}expect[{first[entry.field]}] and {prefix}expect[{index}] cannot be"
                    f" one entry for {entry.field} ({error}); keep one, or put the one that should"
                    " replace the other in a later file or an override"
                )
        entries = [by_field[entry.field] for entry in policy.expect]
        return policy.model_copy(update={"expect": entries}) if entries else policy

    file, *overrides = (merge(prefix, policy) for prefix, policy in rules.policies())
    if errors:
        raise validation_error(origin, errors)
    return cast(Rules, file.model_copy(update={"overrides": overrides}) if overrides else file)


def _merge_entries(one: Expectation, other: Expectation) -> Expectation:
    if one is other:
        return one
    if one.kind is not other.kind:
        raise ValueError("they are different kinds of condition")
    first, second = (entry.model_dump(exclude_none=True) for entry in (one, other))
    for name in first:
        # Compared as text, because in Python `True == 1`.
        if name in second and repr(first[name]) != repr(second[name]):
            raise ValueError(f"they differ in {name}")
    try:
        return Expectation.model_validate(first | second)
    except ValidationError as error:
        raise ValueError(error.errors()[0]["msg"].removeprefix("Value error, ")) from None


def parse_record_options(text: bytes) -> RecordOptions:
    try:
        options = _EXACT_JSON.decode(text.decode())
        if file_only := [name for name in options if name not in RecordOptions.model_fields]:
            raise RecordError("invalid_rules", f"only a rules file may set {', '.join(file_only)}")
        if not regexes.fit_together(_regexes_in(options)):
            raise RecordError("too_large", _REGEXES_TOO_LARGE)
        return RecordOptions.model_validate(options)
    except ValidationError as error:
        details = error.errors()[:_MAX_ERRORS_SHOWN]
        cause = "; ".join(map(describe_error, details))
        advised = "; ".join(describe_error(detail) + _slash_hint(detail) for detail in details)
        raise RecordError("invalid_rules", cause, advised=advised) from None
    except (ArithmeticError, RecursionError):
        raise RecordError("invalid_rules", "an option's value is far out of range") from None


def _regexes_in(options: Mapping[str, Any]) -> frozenset[str]:
    """Returns the regexes in a record's raw options, before validation compiles each one."""
    lists = (value[:MAX_RECORD_ENTRIES] for value in options.values() if isinstance(value, list))
    fields = (item.get("field") if isinstance(item, dict) else item for item in chain(*lists))
    return frozenset(
        field
        for field in fields
        if isinstance(field, str)
        and field.startswith(REGEX_PREFIX)
        and len(field) <= MAX_PATTERN_LENGTH
    )


def require_labels(rules: Rules, defined: Collection[str], origin: str) -> None:
    """Refuses an override or a waiver on an undefined label, which would never apply."""
    whens = {f"overrides[{index}]": override.when for index, override in enumerate(rules.overrides)}
    whens |= {path: waiver.when or {} for path, waiver, _ in rules.all_waivers()}
    errors = [
        f"{path}.when.{name}: no such label; define it with --label {name}=POINTER,"
        " or as a column of --inventory"
        for path, when in whens.items()
        for name in when
        if name not in defined
    ]
    if errors:
        raise validation_error(origin, errors)


def validation_error(origin: str, errors: list[str]) -> UsageError:
    if len(errors) > _MAX_ERRORS_SHOWN:
        errors[_MAX_ERRORS_SHOWN:] = [f"and {len(errors) - _MAX_ERRORS_SHOWN} more"]
    return UsageError("\n  ".join([f"{origin} is not valid:", *errors]))


def describe_error(detail: Mapping[str, Any], names: Collection[str] = _NAMES) -> str:
    """Describes one Pydantic error. A misspelt option is looked up among `names`."""
    steps = (
        f"[{step}]" if isinstance(step, int) else f".{step[:_MAX_NAME_SHOWN]}"
        for step in detail["loc"]
    )
    path = "".join(steps).removeprefix(".") or "the top level"
    if detail["type"] == "extra_forbidden":
        name = str(detail["loc"][-1])
        if name in names:
            return f"{path}: this option is not allowed here"
        # In `tolerances[0]`, only the members of a tolerance would help.
        models = [_ENTRY_MODELS[step] for step in detail["loc"][:-1] if step in _ENTRY_MODELS]
        allowed = _NAMES_IN[models[-1]] if models else names
        likely = difflib.get_close_matches(name[:_MAX_NAME_SHOWN], allowed, n=1)
        return f"{path}: unknown option" + "".join(f"; did you mean {name}?" for name in likely)
    if detail["type"] == "missing":
        return f"{path}: this is required"
    if detail["type"] == "model_type":
        return f"{path}: expected an object"
    message = detail["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
    return f"{path}: {message[0].lower()}{message[1:]}"


def _quote_entry(detail: Mapping[str, Any], data: Any) -> str:
    """Quotes the invalid pattern or its entry, which helps to find it among thousands."""
    given = detail["input"]
    if _is_a_bare_name(detail):
        return f" (for {given!r}, did you mean {pointers.from_dots(given)!r}?)"
    for step in detail["loc"]:
        if isinstance(data, list) or (isinstance(data, dict) and step in data):
            data = data[step]
        if isinstance(data, dict) and isinstance(data.get("field"), str):
            return f" (the entry for {data['field'][:MAX_PATTERN_LENGTH]})"
    return ""


def _slash_hint(detail: Mapping[str, Any]) -> str:
    return f"; write {pointers.from_dots(detail['input'])}" if _is_a_bare_name(detail) else ""


def _is_a_bare_name(detail: Mapping[str, Any]) -> bool:
    """Whether the error is about a pattern with no slash, such as `firmware` or `pump.rpm`."""
    error = detail.get("ctx", {}).get("error")
    return isinstance(error, NoLeadingSlashError) and "*" not in detail["input"]
