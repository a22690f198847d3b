"""Masks what the rules in a manifest say of secret values."""

import json
from collections.abc import Container
from decimal import Decimal
from typing import Any

import msgspec

from pipeline.base.vocabulary import MASK
from pipeline.secrets.labels import LabelSecrecy

_WITH_VALUES = ("expect", "defaults", "rewrites")
"""The options whose entries spell out values."""
_NO_VALUES = ("field", "unit", "present", "scheme", "keys")
_ENCODER = msgspec.json.Encoder(decimal_format="number")


def masked_rules(text: msgspec.Raw, labels: LabelSecrecy, suspects: Container[str]) -> msgspec.Raw:
    """`suspects` are patterns that have met a secret. Returns `text` itself if it tells none."""
    rules, before = (json.loads(bytes(text), parse_float=Decimal) for _ in range(2))
    for options in (rules, *rules.get("overrides", ())):
        for entry in _entries(options):
            values = {name: value for name, value in entry.items() if name not in _NO_VALUES}
            if entry["field"] in suspects or labels.secrecy.tells(entry["field"], _strings(values)):
                entry.update(dict.fromkeys(values, MASK))
        for when in (
            selector.get("when", {}) for selector in (options, *options.get("waivers", ()))
        ):
            for name, texts in when.items():
                if any(labels.hides(name, text) for text in texts):
                    when[name] = [MASK]
    return text if rules == before else msgspec.Raw(_ENCODER.encode(rules))


def patterns_with_values(text: msgspec.Raw) -> list[str]:
    rules = json.loads(bytes(text), parse_float=Decimal)
    policies = (rules, *rules.get("overrides", ()))
    return [entry["field"] for options in policies for entry in _entries(options)]


def _entries(options: dict[str, Any]) -> list[dict[str, Any]]:
    return [entry for name in _WITH_VALUES for entry in options.get(name, ())]


def _strings(members: dict[str, Any]) -> list[str]:
    lists = (value if isinstance(value, list) else [value] for value in members.values())
    return [item for items in lists for item in items if isinstance(item, str)]
