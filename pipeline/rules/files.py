"""Rules files in JSON, YAML and TOML, all read with exact numbers."""

import json
import os
import re
import tomllib
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from decimal import Decimal
from pathlib import PurePosixPath
from typing import Any, cast

import msgspec

from pipeline.base.errors import UsageError
from pipeline.base.storage import Location, s3_errors
from pipeline.rules.options import Rules
from pipeline.rules.validation import file_rules, require_labels
from pipeline.rules.values import WrittenInt

_OneSource = str | os.PathLike[str] | Mapping[str, Any]
RulesSource = _OneSource | Sequence[_OneSource] | None

_MAX_BYTES = 16 << 20
_QUOTED_VALUE = re.compile(r" with value .*| '(?!<)[^']{3,}'", re.DOTALL)
_CANONICAL = msgspec.json.Encoder(decimal_format="number", order="sorted")


def load_rules(
    source: RulesSource, labels: Collection[str] | None, defaults: Mapping[str, Any] | None = None
) -> Rules:
    """Rules from files or mappings, each laid over those before it and all over `defaults`.

    Overrides and waivers may use only `labels`.
    """
    each = [_one(one, labels) for one in _listed(source)]
    if len(each) == 1 and not defaults:
        return each[0]
    options = dict(defaults or {})
    for rules in each:
        for name, value in _given(rules).items():
            options[name] = options.get(name, []) + value if isinstance(value, list) else value
    return file_rules(options, "the sum of the rules files")


def rules_files(source: RulesSource) -> list[Location]:
    return [Location.of(one) for one in _listed(source) if not isinstance(one, Mapping)]


def rules_in_force(rules: Rules) -> dict[str, Any]:
    """Every option with its value. In an override only those given, as a default counts there."""
    return Rules().model_dump() | _given(rules)


def rules_to_json(rules: Rules) -> str:
    """One spelling for rules that mean the same. Options added later will not change it."""
    defaults = Rules().model_dump()
    changed = {
        name: value for name, value in rules_in_force(rules).items() if value != defaults[name]
    }
    return _CANONICAL.encode(changed).decode()


def rules_from_json(text: str) -> Rules:
    return Rules.model_validate(_json(text))


def _given(rules: Rules) -> dict[str, Any]:
    return rules.model_dump(exclude_unset=True, exclude_none=True, by_alias=True)


def _listed(source: RulesSource) -> Sequence[_OneSource]:
    return [source] if isinstance(source, str | os.PathLike | Mapping) else source or []


def _one(source: _OneSource, labels: Collection[str] | None) -> Rules:
    if isinstance(source, Mapping):
        data, origin = cast(object, dict(source)), "the set of rules"
    else:
        file = Location.of(source)
        data, origin = _parse(file), f"the rules file {file}"
    rules = file_rules(data, origin)
    if labels is not None:
        require_labels(rules, labels, origin)
    return rules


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
    from ruamel.yaml.error import MarkedYAMLError, YAMLError
    from ruamel.yaml.nodes import ScalarNode

    class Exact(SafeConstructor):
        def number(self, node: ScalarNode) -> Decimal:
            return Decimal(node.value.lower().replace(".inf", "inf").replace(".nan", "nan"))

        def integer(self, node: ScalarNode) -> int:
            number = WrittenInt(self.construct_yaml_int(node))
            number.text = node.value
            return number

    Exact.add_constructor("tag:yaml.org,2002:int", Exact.integer)
    Exact.add_constructor("tag:yaml.org,2002:float", Exact.number)
    Exact.add_constructor("tag:yaml.org,2002:timestamp", Exact.construct_yaml_str)
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = Exact
    try:
        return yaml.load(text)
    except MarkedYAMLError as error:
        # The parser's own message shows the line and the values in it, which may be secret.
        problem, mark = _QUOTED_VALUE.sub("", error.problem or ""), error.problem_mark
        place = f" (line {mark.line + 1}, column {mark.column + 1})" if mark else ""
        hint = "; put text that starts with * in quotes" if "alias" in problem else ""
        raise ValueError(problem.removeprefix("but ") + place + hint) from None
    except YAMLError as error:
        raise ValueError(str(error).partition("\n")[0]) from None


_PARSERS: dict[str, tuple[str, Callable[[str], object]]] = {
    ".json": ("JSON", _json),
    ".toml": ("TOML", _toml),
    ".yaml": ("YAML", _yaml),
    ".yml": ("YAML", _yaml),
}
