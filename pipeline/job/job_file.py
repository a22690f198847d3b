"""Reads a job file: the flags of `twindiff run`, kept in YAML, TOML or JSON."""

import os
from collections.abc import Mapping
from datetime import date
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationError, WithJsonSchema, create_model

from pipeline.read.options import STANDARD_INPUT, Option, OptionKind
from pipeline.report.format import date_or_today
from pipeline.rules.validation import describe_error, parse_file, validation_error
from pipeline.rules.values import Day, Strict, as_written
from pipeline.support.storage import Location
from pipeline.syntax.values import fill_in_dates

_PEER_FLAGS = ("peers", "peers_by", "agreement")
_KEYS_EXCLUDED_BY = {
    "inputs": ("target", "observed", "layers", *_PEER_FLAGS),
    "observed": ("inputs",),
    "target": ("inputs", *_PEER_FLAGS),
    "layers": _PEER_FLAGS,
    "peers": ("target", "layers", "peers_by"),
    "peers_by": ("target", "layers", "peers"),
}
"""For each flag: the job file's keys that conflict with it, and are dropped if it is given."""


def _reject_mapping(value: object) -> object:
    if isinstance(value, dict):
        raise ValueError("expected a path; put one that starts with { in quotes")
    return value


def _to_text(value: object) -> object:
    """Turns back into text what YAML or TOML parsed as a number or a date, such as `2024`."""
    if isinstance(value, date):
        return value.isoformat()
    is_number = isinstance(value, int | Decimal) and not isinstance(value, bool)
    return as_written(value) if is_number else value


_Path = Annotated[str, Field(min_length=1), BeforeValidator(_reject_mapping)]
_ONE_OR_MORE = (
    BeforeValidator(lambda value: value if isinstance(value, list) else [value]),
    WithJsonSchema({"type": ["string", "array"], "items": {"type": "string"}}),
)
_Paths = Annotated[list[_Path], *_ONE_OR_MORE]
_Text = Annotated[str, BeforeValidator(_to_text), WithJsonSchema({"type": ["string", "number"]})]
_Names = Annotated[list[_Text], *_ONE_OR_MORE]
_TYPES: dict[OptionKind, Any] = {
    OptionKind.TEXT: str,
    OptionKind.SCALAR: _Text,
    OptionKind.POINTER: str,
    OptionKind.POINTERS: Annotated[list[str], *_ONE_OR_MORE],
    OptionKind.PATH: _Path,
    OptionKind.PATHS: _Paths,
    OptionKind.SWITCH: bool,
    OptionKind.COUNT: Annotated[int, Field(ge=1)],
    OptionKind.DATE: Day,
    OptionKind.LABELS: dict[str, str],
    OptionKind.NAMES: _Names,
}


def _model_field(name: str, option: Option) -> Any:
    type_ = Literal[option.choices] if option.choices else _TYPES[option.kind]
    return type_ | None, Field(default=None, alias=name, description=option.help)


def job_file_model(options: Mapping[str, Option]) -> type[Strict]:
    """Returns the model of a file that has a key for each of the options."""
    # Pydantic keeps the name `json` for itself.
    keys = {"as_json" if key == "json" else key: _model_field(key, options[key]) for key in options}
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
    """Returns the file's keys, overridden by the flags. Labels are merged one by one."""
    file = Location.of(path)
    keys = _parse_and_validate(file, options).model_dump(exclude_none=True, by_alias=True)
    # The date is fixed here, so that the paths and the report agree even across midnight.
    run_date = date_or_today(flags.get("run_date") or keys.get("run_date"))

    def resolve(path: str) -> str:
        return (
            path if path == STANDARD_INPUT else file.resolve_relative(fill_in_dates(path, run_date))
        )

    for name in [
        name for name in keys if options[name].kind in (OptionKind.PATH, OptionKind.PATHS)
    ]:
        paths = keys[name]
        keys[name] = resolve(paths) if isinstance(paths, str) else [*map(resolve, paths)]
    for name in flags:
        for other in _KEYS_EXCLUDED_BY.get(name, ()):
            keys.pop(other, None)
    labels = {**keys.get("labels", {}), **flags.get("labels", {})}
    return {**keys, **flags, "labels": labels, "run_date": run_date, "file": path}


def _parse_and_validate(file: Location, options: Mapping[str, Option]) -> Strict:
    try:
        return job_file_model(options).model_validate(parse_file(file, "job file"))
    except ValidationError as error:
        names = [*options, "$schema"]
        messages = [describe_error(detail, names) for detail in error.errors()]
        raise validation_error(f"the job file {file}", messages) from None
