"""Rules files in JSON, YAML and TOML, all read with exact numbers."""

import json
import os
import tomllib
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from decimal import Decimal
from pathlib import PurePosixPath
from typing import Any, cast

import msgspec

from pipeline.base.errors import UsageError
from pipeline.base.storage import Location, s3_errors
from pipeline.rules.options import Rules
from pipeline.rules.validation import file_rules, require_labels

RulesSource = str | os.PathLike[str] | Mapping[str, Any] | None

_MAX_BYTES = 16 << 20
_CANONICAL = msgspec.json.Encoder(decimal_format="number", order="sorted")


def load_rules(
    source: RulesSource, labels: Collection[str] | None, defaults: Mapping[str, Any] | None = None
) -> Rules:
    """Rules from a file or a mapping, laid over `defaults`. Overrides may use only `labels`."""
    if source is None or isinstance(source, Mapping):
        data, origin = cast(object, dict(source or {})), "the set of rules"
    else:
        file = Location.of(source)
        data, origin = _parse(file), f"the rules file {file}"
    if isinstance(data, dict):
        data = {**(defaults or {}), **data}
    rules = file_rules(data, origin)
    if labels is not None:
        require_labels(rules, labels, origin)
    return rules


def rules_in_force(rules: Rules) -> dict[str, Any]:
    """Every option with its value. In an override only those given, as a default counts there."""
    given = rules.model_dump(exclude_unset=True, exclude_none=True)
    return Rules().model_dump() | given


def rules_to_json(rules: Rules) -> str:
    """One spelling for rules that mean the same. Options added later will not change it."""
    defaults = Rules().model_dump()
    changed = {
        name: value for name, value in rules_in_force(rules).items() if value != defaults[name]
    }
    return _CANONICAL.encode(changed).decode()


def rules_from_json(text: str) -> Rules:
    return Rules.model_validate(_json(text))


def _parse(file: Location) -> object:
    language, parser = _PARSERS.get(PurePosixPath(file.path).suffix.lower(), _PARSERS[".json"])
    try:
        with s3_errors(), file.open() as stream:
            content = stream.read(_MAX_BYTES + 1)
    except (FileNotFoundError, IsADirectoryError):
        raise UsageError(f"there is no rules file {file}") from None
    if len(content) > _MAX_BYTES:
        raise UsageError(f"the rules file {file} is larger than {_MAX_BYTES >> 20} MiB")
    if not content.strip():
        raise UsageError(f"the rules file {file} is empty; for no rules, leave out --rules")
    try:
        return parser(content.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        cause = f"byte {error.start} is not UTF-8; save the file as UTF-8"
    except ValueError as error:
        cause = str(error)
    except (ArithmeticError, RecursionError):
        cause = "a number or the nesting is far out of range"
    raise UsageError(f"the rules file {file} is not valid {language}: {cause}")


def _json(text: str) -> object:
    def members(pairs: list[tuple[str, object]]) -> dict[str, object]:
        for key, uses in Counter(key for key, _ in pairs).items():
            if uses > 1:
                raise ValueError(f'the key "{key}" stands twice in one object')
        return dict(pairs)

    return json.loads(text, parse_float=Decimal, parse_constant=Decimal, object_pairs_hook=members)


def _toml(text: str) -> object:
    return tomllib.loads(text, parse_float=Decimal)


def _yaml(text: str) -> object:
    """YAML 1.2, in which `1e-3` is a number and `no` is not a boolean."""
    from ruamel.yaml import YAML
    from ruamel.yaml.constructor import SafeConstructor
    from ruamel.yaml.error import YAMLError
    from ruamel.yaml.nodes import ScalarNode

    class Exact(SafeConstructor):
        def number(self, node: ScalarNode) -> Decimal:
            return Decimal(node.value.lower().replace(".inf", "inf").replace(".nan", "nan"))

    Exact.add_constructor("tag:yaml.org,2002:float", Exact.number)
    Exact.add_constructor("tag:yaml.org,2002:timestamp", Exact.construct_yaml_str)
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = Exact
    try:
        return yaml.load(text)
    except YAMLError as error:
        raise ValueError(str(error).partition("\nTo suppress")[0].strip()) from None


_PARSERS: dict[str, tuple[str, Callable[[str], object]]] = {
    ".json": ("JSON", _json),
    ".toml": ("TOML", _toml),
    ".yaml": ("YAML", _yaml),
    ".yml": ("YAML", _yaml),
}
