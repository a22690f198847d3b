"""Platforms' exports. To add one, write its `Preset` and list it here and in `PresetName`."""

from pipeline.read.layout import PresetName
from pipeline.read.records.presets import aws_shadow, azure_twin, ditto
from pipeline.read.records.presets.preset import Preset

PRESETS: dict[PresetName, Preset] = {
    "aws-shadow": aws_shadow.PRESET,
    "azure-twin": azure_twin.PRESET,
    "ditto": ditto.PRESET,
}
