"""Platforms' exports. To add one, write its `Preset` and list it here and in `PresetName`."""

from pipeline.layout import PresetName
from pipeline.read.presets import aws_shadow, azure_twin, ditto
from pipeline.read.presets.preset import Preset

PRESETS: dict[PresetName, Preset] = {
    "aws-shadow": aws_shadow.PRESET,
    "azure-twin": azure_twin.PRESET,
    "ditto": ditto.PRESET,
}
