"""Azure IoT Hub: the bulk export `devices.txt`, twins, and query results.

IoT Edge's two system modules report their settings in another form, so their sides are aligned.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pipeline.read.records import raw
from pipeline.read.records.presets.preset import Preset, Twin
from pipeline.read.records.raw import Members, Value, id_text, is_object, members_of
from pipeline.support.errors import RecordError
from pipeline.syntax import pointers
from pipeline.syntax.json_text import encode
from pipeline.syntax.pointers import Pointer

_BOOKKEEPING = frozenset({"$metadata", "$version"})
_ACKNOWLEDGEMENT = frozenset({"value", "ac", "av"})
"""The members with which a device answers a desired value. `ac` is its status code."""
_REFUSAL_CODE = re.compile(r"[4-9][0-9]{2}|[1-9][0-9]{3,8}")
_MAX_DEPTH = 10
_NOT_COMPARABLE: dict[str | None, list[Pointer]] = {
    "$edgeAgent": [
        ("schemaVersion",),
        ("integrity",),
        ("runtime", "settings", "registryCredentials"),
        *(("systemModules", "edgeAgent", key) for key in ("status", "restartPolicy", "version")),
    ],
    "$edgeHub": [
        ("schemaVersion",),
        ("integrity",),
        ("routes",),
        ("storeAndForwardConfiguration",),
        ("mqttBroker",),
    ],
}
"""The settings of each system module that are never reported, or always as "1.0"."""
_APPLIED = encode({"code": 200})
_CREATE_OPTIONS = re.compile(r"createOptions([0-9]{2})?")
"""Long options are cut into several strings: `createOptions`, `createOptions01` and so on."""
_UPSTREAM = "$upstream"
"""Stands for the host of a gateway's parent, which the twin does not name."""
_HOST = re.compile(r"^[^/:]+(?=:[0-9]+/)")


def _name(twin: Members) -> str | None:
    device = id_text(twin.get("deviceId"), "deviceId") or id_text(twin.get("id"), "id")
    module = _module(twin)
    return f"{device}/{module}" if device and module else device


def _module(twin: Members) -> str | None:
    return None if raw.is_absent(twin.get("moduleId")) else id_text(twin["moduleId"], "moduleId")


def _twins(twin: Members) -> list[Twin]:
    properties = members_of(twin.get("properties"), "properties")
    desired, reported = (
        members_of(properties.get(side), f"properties.{side}") for side in ("desired", "reported")
    )
    _align_edge_module(_module(twin), desired, reported)
    _unwrap_components(desired, reported)
    refusals: list[tuple[str, int]] = []
    return [Twin(_clean(desired, (), []), _clean(reported, (), refusals), "", tuple(refusals))]


def _is_component(members: Members) -> bool:
    return bytes(members.get("__t", b"")) == b'"c"'


def _unwrap_components(desired: Members, reported: Members) -> None:
    """Unwraps a component's desired values, which may come as `{"value": 57}`.

    If the device reports an object with a `value` too, that object is the property itself.
    """
    for name, value in desired.items():
        wanted = _members(value) if b'"value"' in bytes(value) else {}
        found = _members(reported.get(name)) if wanted else {}
        if _is_component(wanted) or _is_component(found):
            for key, member in wanted.items():
                is_wrapped = _members(member).keys() == {"value"}
                if is_wrapped and "value" not in _members(_acknowledged_value(found.get(key))):
                    wanted[key] = _members(member)["value"]
            desired[name] = encode(wanted)


def _members(value: Value | None) -> Members:
    return members_of(value, "") if is_object(value) else {}


def _acknowledged_value(value: Value | None) -> Value | None:
    members = _members(value)
    return members["value"] if members.keys() - {"ad"} == _ACKNOWLEDGEMENT else value


def _clean(members: Members, at: Pointer, refusals: list[tuple[str, int]]) -> Value:
    """Drops the bookkeeping, replaces acknowledgements by their values, and notes the refusals."""
    if _is_component(members):
        del members["__t"]
    kept = {key: value for key, value in members.items() if key not in _BOOKKEEPING}
    for key, value in kept.items():
        if not is_object(value) or len(at) >= _MAX_DEPTH:
            continue
        inner = members_of(value, "")
        if inner.keys() - {"ad"} == _ACKNOWLEDGEMENT:
            if code := _REFUSAL_CODE.fullmatch(raw.scalar_text(inner["ac"])):
                refusals.append((pointers.to_text((*at, key)), int(code[0])))
            value = inner["value"]
            inner = _members(value)
        kept[key] = _clean(inner, (*at, key), refusals) if is_object(value) else value
    return encode(kept)


def _align_edge_module(module: str | None, desired: Members, reported: Members) -> None:
    """Changes the sides of `$edgeAgent` and `$edgeHub` so that they agree on a healthy gateway."""
    if module not in _NOT_COMPARABLE:
        return
    if any(not key.startswith("$") for key in desired):
        desired["lastDesiredStatus"] = _APPLIED
        if "$version" in desired:
            desired["lastDesiredVersion"] = desired["$version"]
    for group in ("modules", "systemModules"):
        with _editing(group, desired, reported) as modules:
            for name in modules[0] | modules[1]:
                with _editing(name, *modules) as sides:
                    _align_module(name, *sides)
    for side in (desired, reported):
        for pointer in _NOT_COMPARABLE[module]:
            raw.remove(side, pointer)


@contextmanager
def _editing(key: str, desired: Members, reported: Members) -> Iterator[list[Members]]:
    """Yields the object at `key` of each side, and afterwards writes back the changed objects."""
    sides = desired, reported
    inner = [members_of(side[key], "") if is_object(side.get(key)) else {} for side in sides]
    yield inner
    for side, members in zip(sides, inner, strict=True):
        if members:
            side[key] = encode(members)
    # An empty `env` or `modules` asks for nothing, and need not be reported.
    if is_object(desired.get(key)) and not inner[0]:
        del desired[key]


def _align_module(name: str, desired: Members, reported: Members) -> None:
    # The reported `status` only repeats the desired one.
    if "status" in desired:
        desired["runtimeStatus"] = desired["status"]
    elif name == "edgeAgent" and desired and "runtimeStatus" in reported:
        # A deployment has no status for the agent itself, which always has to run.
        desired["runtimeStatus"] = encode("running")
    with _editing("settings", desired, reported) as settings:
        _align_images(*settings)
        for side in settings:
            _parse_create_options(side)
    with _editing("env", desired, reported) as variables:
        for variable in list(variables[0]):
            with _editing(variable, *variables) as sides:
                _align_variable(*sides)


def _align_images(desired: Members, reported: Members) -> None:
    """The agent reports `$upstream:443/m` as `parent.example:443/m:latest`."""
    is_upstream = _image(desired).startswith(f"{_UPSTREAM}:")
    for side in (desired, reported):
        if image := _image(side):
            tag = "" if ":" in image.rpartition("/")[2] else ":latest"
            side["image"] = encode((_HOST.sub(_UPSTREAM, image) if is_upstream else image) + tag)


def _image(settings: Members) -> str:
    image = settings.get("image")
    return raw.scalar_text(image).strip() if image and raw.first_byte(image) == raw.QUOTE else ""


def _align_variable(desired: Members, reported: Members) -> None:
    """The agent reports each value as a string: 0 as "0", null as "", true as "true" or "True"."""
    if "value" not in desired:
        return
    is_boolean = bytes(desired["value"]) in (b"true", b"false")
    for side in (desired, reported):
        if (value := side.get("value")) is not None:
            text = "" if raw.is_absent(value) else raw.scalar_text(value)
            side["value"] = encode(text.lower() if is_boolean else text)


def _parse_create_options(settings: Members) -> None:
    """Parses `createOptions`, to be compared by leaf: the agent rewrites it, and adds labels."""
    if keys := sorted(filter(_CREATE_OPTIONS.fullmatch, settings)):
        text = "".join(raw.scalar_text(settings[key]) for key in keys).strip()
        with suppress(RecordError):
            options = raw.as_object(raw.Text(b"{}" if text in ("", "null") else text.encode()), "")
            for key in keys:
                del settings[key]
            settings["createOptions"] = options


PRESET = Preset(
    name_of=_name,
    twins_of=_twins,
    bodies=("properties",),
    ids=("deviceId", "id", "moduleId"),
    details=("authentication", "tags", "etag", "eTag", "twinETag", "status", "connectionState"),
    secret="authentication",
)
