"""Azure IoT Edge, whose two system modules do not report what they were asked in the same words."""

import re
from contextlib import suppress

from pipeline.base.errors import RecordError
from pipeline.base.json_text import encode
from pipeline.base.pointers import Pointer
from pipeline.read.records import raw
from pipeline.read.records.raw import Members, is_object, members_of

_NOT_COMPARABLE: dict[str | None, list[Pointer]] = {
    "$edgeAgent": [("schemaVersion",), ("runtime", "settings", "registryCredentials")],
    "$edgeHub": [("schemaVersion",), ("routes",), ("storeAndForwardConfiguration",)],
}
"""These are never reported, or as "1.0" whatever was desired."""
_APPLIED = encode({"code": 200})
_CREATE_OPTIONS = re.compile(r"createOptions([0-9]{2})?")
"""Long ones are cut into several strings: `createOptions`, `createOptions01` and so on."""


def make_comparable(module: str | None, desired: Members, reported: Members) -> None:
    """Changes the sides of `$edgeAgent` and `$edgeHub` so that they agree on a healthy gateway."""
    if module not in _NOT_COMPARABLE:
        return
    if any(not key.startswith("$") for key in desired):
        desired["lastDesiredStatus"] = _APPLIED
    for side in (desired, reported):
        for pointer in _NOT_COMPARABLE[module]:
            raw.remove(side, pointer)
        for group in ("modules", "systemModules"):
            if is_object(side.get(group)):
                modules = members_of(side[group], "").items()
                side[group] = encode(
                    {name: _module(value, is_desired=side is desired) for name, value in modules}
                )


def _module(value: raw.Value, *, is_desired: bool) -> object:
    if not is_object(value):
        return value
    module = members_of(value, "")
    # The reported `status` only repeats the desired one.
    if is_desired and "status" in module:
        module["runtimeStatus"] = module["status"]
    if is_object(module.get("settings")):
        module["settings"] = encode(_with_create_options_opened(members_of(module["settings"], "")))
    return module


def _with_create_options_opened(settings: Members) -> Members:
    """The agent writes their JSON anew, with labels added, so it is compared leaf by leaf."""
    keys = sorted(filter(_CREATE_OPTIONS.fullmatch, settings))
    if keys:
        text = "".join(raw.scalar_text(settings[key]) for key in keys).strip() or "{}"
        with suppress(RecordError):
            options = raw.as_object(raw.Text(text.encode()), "")
            settings = {key: value for key, value in settings.items() if key not in keys}
            settings["createOptions"] = options
    return settings
