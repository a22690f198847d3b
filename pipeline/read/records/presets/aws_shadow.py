"""AWS IoT: a shadow from `GetThingShadow`, or things from `aws iot search-index`."""

from pipeline.read.records.presets.preset import Preset, Twin
from pipeline.read.records.raw import Members, id_text, members_of


def _name(thing: Members) -> str | None:
    return id_text(thing.get("thingName"), "thingName")


def _twins(thing: Members) -> list[Twin]:
    if "shadow" not in thing:
        return [_twin(thing, "")]
    shadow = members_of(thing["shadow"], "shadow")
    named = [
        _twin(members_of(one, "a named shadow"), f"/{name}")
        for name, one in members_of(shadow.get("name"), "shadow.name").items()
    ]
    classic = _twin(shadow, "")
    has_only_named = named and classic.target is None and classic.observed is None
    return named if has_only_named else [classic, *named]


def _twin(shadow: Members, suffix: str) -> Twin:
    """The index leaves out the `state` around the two sides."""
    state = members_of(shadow["state"], "state") if "state" in shadow else shadow
    return Twin(state.get("desired"), state.get("reported"), suffix)


PRESET = Preset(
    _name,
    _twins,
    max_fields=10_000,
    fields=("state", "shadow", "thingName"),
    page="things",
    named_after_file=True,
)
