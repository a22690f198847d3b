"""AWS IoT: shadows, the messages of `/update/documents`, and things from `search-index`."""

from pipeline.read.records.presets.preset import Preset, Twin, refuse_error_body
from pipeline.read.records.raw import Members, Value, id_text, is_absent, is_object, members_of
from pipeline.support.errors import RecordError
from pipeline.syntax.json_text import encode
from pipeline.syntax.values import MAX_DEPTH

_BODIES = ("state", "desired", "reported")


def _name(thing: Members) -> str | None:
    return id_text(thing.get("thingName"), "thingName")


def _twins(thing: Members) -> list[Twin]:
    if "shadow" not in thing:
        is_update = "current" in thing and thing.keys().isdisjoint(_BODIES)
        shadow = members_of(thing["current"], "current") if is_update else thing
        if is_update and "state" not in shadow:
            raise RecordError("invalid_record", "the record has no state in current")
        return [_twin(shadow, "")]
    shadow = members_of(thing["shadow"], "shadow")
    named = [
        _twin(members_of(value, "a named shadow"), f"/{name}")
        for name, value in members_of(shadow.get("name"), "shadow.name").items()
    ]
    classic = _twin(shadow, "")
    has_only_named = named and classic.target is None and classic.observed is None
    return named if has_only_named else [classic, *named]


def _twin(shadow: Members, suffix: str) -> Twin:
    """Returns a shadow's two sides. `search-index` leaves out the `state` around them."""
    refuse_error_body(shadow, _BODIES)
    state = members_of(shadow["state"], "state") if "state" in shadow else shadow
    if "state" in shadow and state and state.keys().isdisjoint(("desired", "reported")):
        raise RecordError("invalid_record", "the state has no desired or reported; is it a delta?")
    desired = state.get("desired")
    if desired is not None and b"null" in bytes(desired):
        desired = encode(_without_deleted(members_of(desired, "the target side"), depth=1))
    return Twin(desired, state.get("reported"), suffix)


def _without_deleted(members: Members, depth: int) -> Members:
    """Drops desired members that are null, and objects that held nothing else, as AWS does."""
    kept: dict[str, Value] = {}
    for key, value in members.items():
        if is_object(value) and b"null" in bytes(value) and depth <= MAX_DEPTH:
            if inner := _without_deleted(members_of(value, ""), depth + 1):
                kept[key] = encode(inner)
        elif not is_absent(value):
            kept[key] = value
    return kept


PRESET = Preset(
    name_of=_name,
    twins_of=_twins,
    bodies=(*_BODIES, "shadow", "current"),
    ids=("thingName",),
    details=(
        "thingId",
        "thingArn",
        "thingTypeName",
        "thingGroupNames",
        "attributes",
        "connectivity",
    ),
    page="things",
    next_page=("nextToken", "NextToken"),
    named_after_file=True,
)
