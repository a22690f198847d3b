"""Eclipse Ditto: things, alone or from a search."""

from pipeline.read.records.presets.preset import Preset, Twin
from pipeline.read.records.raw import Members, Value, id_text, members_of
from pipeline.syntax.json_text import encode


def _name(thing: Members) -> str | None:
    return id_text(thing.get("thingId"), "thingId")


def _twins(thing: Members) -> list[Twin]:
    listed = members_of(thing.get("features"), "features")
    features = {name: members_of(feature, "a feature") for name, feature in listed.items()}
    return [Twin(_side(features, "desiredProperties"), _side(features, "properties"))]


def _side(features: dict[str, Members], member: str) -> Value:
    """Returns one side. A feature with nothing on it is left out, or it would be a leaf itself."""
    properties = {
        name: members_of(feature.get(member), member) for name, feature in features.items()
    }
    return encode({name: encode(found) for name, found in properties.items() if found})


PRESET = Preset(
    name_of=_name,
    twins_of=_twins,
    bodies=("features",),
    ids=("thingId",),
    details=("policyId", "definition", "attributes", "_revision", "_created", "_modified"),
    page="items",
    next_page=("cursor", "nextPageOffset"),
)
