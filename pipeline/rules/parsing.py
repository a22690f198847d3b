"""Parses a file of settings in JSON, YAML or TOML, with exact numbers in all three."""

import json
import re
import tomllib
from collections import Counter
from collections.abc import Callable
from decimal import Decimal
from pathlib import PurePosixPath

from pipeline.base.errors import UsageError
from pipeline.base.storage import Location, s3_errors
from pipeline.rules.values import WrittenInt

_MAX_BYTES = 16 << 20
_QUOTED_VALUE = re.compile(r" with value .*| '(?!<)[^']{3,}'", re.DOTALL)


def parse_file(file: Location, what: str) -> object:
    """`what` is its name in messages, as "rules file"."""
    language, parser = _PARSERS.get(PurePosixPath(file.path).suffix.lower(), _PARSERS[".json"])
    try:
        with s3_errors(), file.open() as stream:
            content = stream.read(_MAX_BYTES + 1)
    except (FileNotFoundError, IsADirectoryError):
        raise UsageError(f"there is no {what} {file}") from None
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
        needs_quotes = "alias" in problem or problem.startswith("expected <block end>")
        hint = "; put text that starts with * or { in quotes" if needs_quotes else ""
        raise ValueError(problem.removeprefix("but ") + place + hint) from None
    except YAMLError as error:
        raise ValueError(str(error).partition("\n")[0]) from None


_PARSERS: dict[str, tuple[str, Callable[[str], object]]] = {
    ".json": ("JSON", parse_json),
    ".toml": ("TOML", _toml),
    ".yaml": ("YAML", _yaml),
    ".yml": ("YAML", _yaml),
}
