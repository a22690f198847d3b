"""A job file: the flags of `twindiff run`, kept in YAML, TOML or JSON."""

import os
from collections.abc import Mapping
from datetime import date
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationError, WithJsonSchema, create_model

from pipeline.read.options import STANDARD_INPUT, Kind, Option
from pipeline.report.format import plain_date
from pipeline.rules.validation import fault_in_words, parse_file, refusal
from pipeline.rules.values import Day, Strict, as_written
from pipeline.support.storage import Location
from pipeline.syntax.values import with_dates

_OF_PEERS = ("peers", "peers_by", "agreement")
_REPLACED_WITH = {
    "inputs": ("target", "observed", "layers", *_OF_PEERS),
    "observed": ("inputs",),
    "target": ("inputs", *_OF_PEERS),
    "layers": _OF_PEERS,
    "peers": ("target", "layers", "peers_by"),
    "peers_by": ("target", "layers", "peers"),
}
"""Some flags exclude each other, so one of them also beats the file's keys for the others."""


def _path(value: object) -> object:
    if isinstance(value, dict):
        raise ValueError("expected a path; put one that starts with { in quotes")
    return value


def _text(value: object) -> object:
    """YAML and TOML take `2024` for a number, and TOML has dates and times of its own."""
    if isinstance(value, date):
        return value.isoformat()
    is_number = isinstance(value, int | Decimal) and not isinstance(value, bool)
    return as_written(value) if is_number else value


_Path = Annotated[str, Field(min_length=1), BeforeValidator(_path)]
_ONE_OR_MORE = (
    BeforeValidator(lambda value: value if isinstance(value, list) else [value]),
    WithJsonSchema({"type": ["string", "array"], "items": {"type": "string"}}),
)
_Paths = Annotated[list[_Path], *_ONE_OR_MORE]
_Text = Annotated[str, BeforeValidator(_text), WithJsonSchema({"type": ["string", "number"]})]
_Names = Annotated[list[_Text], *_ONE_OR_MORE]


_TYPES: dict[Kind, Any] = {
    Kind.TEXT: str,
    Kind.SCALAR: _Text,
    Kind.POINTER: str,
    Kind.POINTERS: Annotated[list[str], *_ONE_OR_MORE],
    Kind.PATH: _Path,
    Kind.PATHS: _Paths,
    Kind.SWITCH: bool,
    Kind.COUNT: Annotated[int, Field(ge=1)],
    Kind.DATE: Day,
    Kind.LABELS: dict[str, str],
    Kind.NAMES: _Names,
}


def _key(name: str, option: Option) -> Any:
    type_ = Literal[option.choices] if option.choices else _TYPES[option.kind]
    return type_ | None, Field(default=None, alias=name, description=option.help)


def job_file_model(options: Mapping[str, Option]) -> type[Strict]:
    """Returns the model of a file that has a key for each of the options."""
    # Pydantic keeps the name `json` for itself.
    keys = {"as_json" if name == "json" else name: _key(name, key) for name, key in options.items()}
    return create_model(
        "JobFile",
        __base__=Strict,
        __doc__="A twindiff job file. Paths are relative to it, and take {date} and {date-7d}.",
        json_schema=(
            str | None,
            Field(default=None, alias="$schema", exclude=True, description="For editors."),
        ),
        **keys,
    )


def read_job_file(
    path: str | os.PathLike[str], options: Mapping[str, Option], flags: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the file's keys with the flags laid over them. Labels are laid over one by one."""
    file = Location.of(path)
    keys = _validated(file, options).model_dump(exclude_none=True, by_alias=True)
    # The date is settled here, so that the paths and the report agree even across midnight.
    run_date = plain_date(flags.get("run_date") or keys.get("run_date"))

    def beside_the_file(path: str) -> str:
        return path if path == STANDARD_INPUT else file.beside(with_dates(path, run_date))

    for name in [name for name in keys if options[name].kind in (Kind.PATH, Kind.PATHS)]:
        paths = keys[name]
        keys[name] = (
            beside_the_file(paths) if isinstance(paths, str) else [*map(beside_the_file, paths)]
        )
    for name in flags:
        for other in _REPLACED_WITH.get(name, ()):
            keys.pop(other, None)
    labels = {**keys.get("labels", {}), **flags.get("labels", {})}
    return {**keys, **flags, "labels": labels, "run_date": run_date, "file": path}


def _validated(file: Location, options: Mapping[str, Option]) -> Strict:
    try:
        return job_file_model(options).model_validate(parse_file(file, "job file"))
    except ValidationError as error:
        names = [*options, "$schema"]
        faults = [fault_in_words(detail, names) for detail in error.errors()]
        raise refusal(f"the job file {file}", faults) from None
