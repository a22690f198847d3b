"""A job file: the flags of `twindiff run`, kept in YAML, TOML or JSON."""

import os
from collections.abc import Mapping
from datetime import date
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationError, WithJsonSchema

from pipeline.base.report_format import plain_date
from pipeline.base.storage import Location
from pipeline.read.layout import PresetName
from pipeline.rules.parsing import parse_file
from pipeline.rules.validation import fault_in_words, refusal
from pipeline.rules.values import Day, Strict, as_written

_PATHS = ("inputs", "target", "observed", "out", "rules", "metrics", "inventory")
_REPLACED_WITH = {"inputs": ("target", "observed"), "target": ("inputs",), "observed": ("inputs",)}
"""Pairs and feeds exclude each other, so a flag for one also beats the file's keys of the other."""


def _path(value: object) -> object:
    if isinstance(value, dict):
        raise ValueError("expected a path; put one that starts with {date} in quotes")
    return value


def _text(value: object) -> object:
    """YAML and TOML take `2024` for a number, and TOML has dates and times of its own."""
    if isinstance(value, date):
        return value.isoformat()
    is_number = isinstance(value, int | Decimal) and not isinstance(value, bool)
    return as_written(value) if is_number else value


_Path = Annotated[str, Field(min_length=1), BeforeValidator(_path)]
_Paths = Annotated[
    list[_Path],
    BeforeValidator(lambda value: value if isinstance(value, list) else [value]),
    WithJsonSchema({"type": ["string", "array"], "items": {"type": "string"}}),
]
_Text = Annotated[str, BeforeValidator(_text), WithJsonSchema({"type": ["string", "number"]})]


def _key(description: str) -> Any:
    return Field(default=None, description=description)


class JobFile(Strict):
    """A twindiff job file. Its paths are relative to it, and {date} in them is the run date."""

    inputs: _Paths | None = _key("Files, folders, globs or URLs with pairs.")
    target: _Paths | None = _key("A feed of targets, in place of inputs.")
    observed: _Paths | None = _key("The feed of observed documents.")
    out: _Path | None = _key("The report: a folder or a URL.")
    name: _Text | None = _key("The fleet's name.")
    rules: _Paths | None = _key("Rules files, each laid over those before it.")
    run_date: Day | None = _key("The date to publish as; today in UTC if not given.")
    inventory: _Path | None = _key("A CSV, Parquet or JSONL list of the fleet.")
    inventory_id: _Text | None = _key("Its column of ids, if not the first.")
    preset: PresetName | None = _key("The platform whose export is read.")
    format: Literal["jsonl", "json", "parquet", "yaml"] | None = _key("If a name does not tell.")
    id_from_path: bool | None = _key("Each file is one document, and its path is its id.")
    id_at: str | None = _key("A JSON Pointer to the id in a record.")
    target_id_at: str | None = _key("The same for the target feed, if it differs.")
    target_at: str | None = _key("A JSON Pointer to the target.")
    observed_at: str | None = _key("A JSON Pointer to the observed document.")
    target_key: str | None = _key("Where an observed record names its golden target.")
    latest_by: str | None = _key(
        "Of one id's records, the one with the greatest value here counts."
    )
    not_before: _Text | None = _key("A number, a timestamp, or an offset such as -36h.")
    labels: dict[str, str] | None = _key("Names, each with a JSON Pointer to its value.")
    only_deviations: bool | None = _key("Leave out the leaves that are well in tolerance.")
    workers: Annotated[int, Field(ge=1)] | None = _key("How many processes to use.")
    scheduler: str | None = _key("The address of a Dask cluster.")
    metrics: _Path | None = _key("A file for Prometheus gauges.")
    dry_run: bool | None = _key("Publish nothing, and say what would change.")
    as_json: bool | None = Field(default=None, alias="json", description="Print the summary so.")
    json_schema: str | None = Field(
        default=None, alias="$schema", exclude=True, description="For editors."
    )


def with_job_file(path: str | os.PathLike[str], flags: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the file's keys with the flags laid over them. Labels are laid over one by one."""
    file = Location.of(path)
    keys = _validated(file).model_dump(exclude_none=True, by_alias=True)
    # The date is settled here, so that the paths and the report agree even across midnight.
    run_date = plain_date(flags.get("run_date") or keys.get("run_date"))

    def beside_the_file(path: str) -> str:
        return file.beside(path.replace("{date}", run_date.isoformat()))

    for name in keys.keys() & _PATHS:
        paths = keys[name]
        keys[name] = (
            beside_the_file(paths) if isinstance(paths, str) else [*map(beside_the_file, paths)]
        )
    for name in flags:
        for other in _REPLACED_WITH.get(name, ()):
            keys.pop(other, None)
    labels = {**keys.get("labels", {}), **flags.get("labels", {})}
    return {**keys, **flags, "labels": labels, "run_date": run_date, "file": path}


def _validated(file: Location) -> JobFile:
    try:
        return JobFile.model_validate(parse_file(file, "job file"))
    except ValidationError as error:
        names = [one.alias or name for name, one in JobFile.model_fields.items()]
        faults = [fault_in_words(detail, names) for detail in error.errors()]
        raise refusal(f"the job file {file}", faults) from None
