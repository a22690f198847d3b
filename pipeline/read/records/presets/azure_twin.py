"""Azure IoT Hub: the bulk export `devices.txt`, twins, and query results."""

from pipeline.read.records.presets.preset import Preset, Twin
from pipeline.read.records.raw import (
    Members,
    Value,
    encode,
    id_text,
    is_absent,
    is_object,
    members_of,
)

_BOOKKEEPING = frozenset({"$metadata", "$version"})
_ACKNOWLEDGEMENT = frozenset({"value", "ac", "av"})
_DEEPEST = 10


def _name(twin: Members) -> str | None:
    device = id_text(twin.get("deviceId"), "deviceId") or id_text(twin.get("id"), "id")
    module = None if is_absent(twin.get("moduleId")) else id_text(twin["moduleId"], "moduleId")
    return f"{device}/{module}" if device and module else device


def _twins(twin: Members) -> list[Twin]:
    properties = members_of(twin.get("properties"), "properties")
    desired, reported = (
        _cleaned(members_of(properties.get(side), f"properties.{side}"), depth=1)
        for side in ("desired", "reported")
    )
    return [Twin(desired, reported)]


def _cleaned(members: Members, depth: int) -> Value:
    if bytes(members.get("__t", b"")) == b'"c"':
        del members["__t"]
    return encode(
        {key: _value(one, depth) for key, one in members.items() if key not in _BOOKKEEPING}
    )


def _value(value: Value, depth: int) -> Value:
    if not is_object(value) or depth > _DEEPEST:
        return value
    members = members_of(value, "")
    if members.keys() - {"ad"} == _ACKNOWLEDGEMENT:
        return _value(members["value"], depth + 1)
    return _cleaned(members, depth + 1)


PRESET = Preset(
    _name,
    _twins,
    max_fields=40_000,
    fields=("properties", "deviceId", "id"),
    secret="authentication",
)
