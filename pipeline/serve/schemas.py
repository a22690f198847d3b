"""The endpoint's description: an example request, and the schemas of requests and answers."""

from typing import Any, get_args

from pipeline import __version__
from pipeline.read.layout import Layout
from pipeline.report.tables import LEAVES, SIDES, STATUS_NAMES, Column, ColumnType
from pipeline.rules.options import RecordOptions
from pipeline.support.errors import RejectReason
from pipeline.syntax import pointers

Schema = dict[str, Any]

ROUTE = "/v1/twin-diff"
DESCRIPTION = "Compares a device's observed JSON document with its target, within tolerances."
EXAMPLE = {
    "target": {
        "firmware": "2.4.1",
        "pump": {"pressure_bar": 4, "running": True},
        "site": {"radius_km": 12},
    },
    "observed": {
        "firmware": "2.3.9",
        "pump": {"pressure_bar": 4.15, "running": True},
        "site": {"radius_km": 12.4},
    },
    "default_tolerance_ratio": 0,
    "tolerances": [
        {"field": "/pump/pressure_bar", "tolerance_abs": 0.2, "unit": "bar"},
        {"field": "/site/radius_km", "tolerance_ratio": 0.01, "unit": "km"},
    ],
}

_SINGLE_RECORD_REASONS = get_args(RejectReason)[:5]
"""The later reasons, such as `duplicate_id`, arise only in a run of many records."""
_ERRORS = {
    400: (
        "The request is not valid, or its answer would be too large. The reason is one of"
        f" {', '.join(_SINGLE_RECORD_REASONS)}, or invalid_payment where answers are sold."
    ),
    408: "The body did not arrive in time.",
    413: "The body is too large.",
    503: "The server is busy, or cannot take payments. Try again after Retry-After.",
}
_DETAIL_KEYWORDS = ("title", "description", "default", "pattern", "minLength")


def request_schema(layout: Layout) -> Schema:
    """Returns a request's schema with no `$ref`, so that another schema can embed it."""
    options = RecordOptions.model_json_schema()
    label_members = (name for at in layout.labels.values() for name in pointers.parse(at)[:1])
    members = {
        **{name: {} for name in label_members},
        **{side: {"type": "object"} for side in SIDES},
        "doc_id": {"type": ["string", "integer"]},
        **_inline_refs(options["properties"], options["$defs"]),
    }
    return _object(members) | {"required": list(SIDES), "additionalProperties": False}


def shorten_schema(schema: Schema) -> Schema:
    """Returns a schema without its notes and finer limits, and without null for an absent member.

    >>> shorten_schema({"anyOf": [{"type": "string"}, {"type": "null"}], "title": "Unit"})
    {'type': 'string'}
    """
    short = {key: value for key, value in schema.items() if key not in _DETAIL_KEYWORDS}
    not_null = (choice for choice in short.pop("anyOf", ()) if choice != {"type": "null"})
    if choices := list(map(shorten_schema, not_null)):
        short |= {"anyOf": choices} if len(choices) > 1 else choices[0]
    if "items" in short:
        short["items"] = shorten_schema(short["items"])
    if "properties" in short:
        short["properties"] = {key: shorten_schema(one) for key, one in short["properties"].items()}
    return short


def openapi(layout: Layout, *, is_paid: bool) -> Schema:
    text = {"type": "string"}
    error = _object({"error": _object({"reason": text, "message": text})})
    leaf = _object({column.name: _column_schema(column) for column in LEAVES.columns})
    answer = _object(
        {
            "conforms": {"type": "boolean"},
            "counts": _object({status: {"type": "integer"} for status in STATUS_NAMES}),
            "leaves": {"type": "array", "items": leaf},
            "warnings": {"type": "array", "items": text},
        }
    )
    answer["properties"]["not_judged"] = text | {"description": "Why there was nothing to judge."}
    responses = {200: _json_body("The verdict, whether the pair conforms or not.", answer)}
    responses |= {status: _json_body(description, error) for status, description in _ERRORS.items()}
    if is_paid:
        responses[402] = _json_body("The terms of payment, by x402 version 2.", {"type": "object"})
    request = _json_body("Two documents, and options.", request_schema(layout), example=EXAMPLE)
    compare = {
        "operationId": "twinDiff",
        "summary": DESCRIPTION,
        "requestBody": request | {"required": True},
        "responses": {str(status): responses[status] for status in sorted(responses)},
    }
    health = {"operationId": "health", "responses": {"200": {"description": "It is running."}}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "twindiff", "version": __version__},
        "paths": {ROUTE: {"post": compare}, "/health": {"get": health}},
    }


def _inline_refs(schema: Any, definitions: Schema) -> Any:
    if isinstance(schema, dict):
        schema = definitions[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema
        return {key: _inline_refs(value, definitions) for key, value in schema.items()}
    return schema


def _object(members: Schema) -> Schema:
    return {"type": "object", "properties": members, "required": list(members)}


def _column_schema(column: Column) -> Schema:
    type_ = {ColumnType.FLAG: "boolean", ColumnType.DOUBLE: "number"}.get(column.type, "string")
    schema = {"type": [type_, "null"] if column.nullable else type_}
    return schema | ({"enum": list(STATUS_NAMES)} if column.name == "status" else {})


def _json_body(text: str, schema: Schema, **more: object) -> Schema:
    return {"description": text, "content": {"application/json": {"schema": schema, **more}}}
