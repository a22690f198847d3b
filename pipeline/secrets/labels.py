"""Masks the secrets in labels, and in the rules that a manifest holds.

A label is read from a record by a pointer, which may lead to a secret in a document.
"""

import json
import re
from collections.abc import Container, Iterator, Mapping
from decimal import Decimal
from typing import Any

import msgspec
import polars as pl
import pyarrow as pa

from pipeline.report.format import Manifest, Secrets
from pipeline.report.tables import MASK, SIDES
from pipeline.secrets.defaults import MAY_BE_A_VARIABLE, SECRET_TEXT
from pipeline.secrets.masking import map_distinct
from pipeline.secrets.secrecy import MAY_BE_JSON, Secrecy
from pipeline.syntax.patterns import Place
from pipeline.syntax.pointers import escape

_PRESET_PATHS = {
    "aws-shadow": r"(?=/(?:desired|reported|delta)(/.*))",
    "azure-twin": r"^/properties/(?:desired|reported)(/.*)",
    "ditto": r"^/features(/[^/]*)/(?:desiredP|p)roperties(/.*)",
    "kubernetes": r"^(/.*)",
}
"""For each preset, a regex whose groups turn a pointer into a record into a document's path."""
_OPTIONS_WITH_VALUES = ("expect", "defaults", "rewrites")
_NEVER_MASKED = ("field", "unit", "present", "scheme", "keys")
_ENCODER = msgspec.json.Encoder(decimal_format="number")


class LabelSecrecy:
    """Says which labels are secret. A label that the layout lacks is an inventory column."""

    def __init__(self, secrets: Secrets, layout: Mapping[str, Any], *, has_feeds: bool) -> None:
        self.secrecy = Secrecy(secrets)
        self._defaults_only = Secrecy(Secrets(not_secret=secrets.not_secret))
        """For the rest of a record, where the defaults apply but no pattern does."""
        self._pointers: Mapping[str, str] = layout.get("labels", {})
        self._preset = layout.get("preset")
        self._side_pointers = [
            pointer if pointer is not None else "" if has_feeds else f"/{side}"
            for side in SIDES
            if (pointer := layout.get(f"{side}_at")) is not None or not self._preset
        ]

    @classmethod
    def of_date(cls, secrets: Secrets, manifest: Manifest) -> "LabelSecrecy":
        has_feeds = any(given.get("feed", "pairs") != "pairs" for given in manifest.inputs)
        return cls(secrets, manifest.layout, has_feeds=has_feeds)

    def hides(self, name: str, text: str = "") -> bool:
        """Whether a label with this text is secret. With no text: whether it always is."""
        pointer = self._pointers.get(name, f"/{escape(name)}")
        if name in self._pointers and (paths := list(self.paths_at(pointer))):
            return any(
                self.secrecy.hides(Place(path), text)
                or (re.search(MAY_BE_A_VARIABLE, spelling) and not self.secrecy.is_exempt(path))
                for path in paths
                for spelling in self.secrecy.spellings(path)
            )
        may_hold_a_document = text.startswith("{") and self.secrecy.may_match_in_json(text)
        return may_hold_a_document or self._defaults_only.hides(Place(pointer), text)

    def paths_at(self, pointer: str) -> Iterator[str]:
        """Yields the document paths that a pointer into a record may stand for."""
        matches = re.finditer(_PRESET_PATHS[self._preset], pointer, re.S) if self._preset else ()
        for match in matches:
            path = "".join(match.groups())
            # A `value` segment may belong to an acknowledgement, and then is not in the path.
            yield from {path, re.sub(r"/value(?=/)", "", path)}
        for side in self._side_pointers:
            # A pointer matches a CSV column case-insensitively.
            if f"{pointer}/".lower().startswith(f"{side}/".lower()):
                yield pointer[len(side) :]

    def mask(self, rows: pa.Table, found: set[str], *, are_bad: bool = False) -> pa.Table:
        """Masks each label column, and adds the names of the secret labels to `found`.

        `are_bad` is for rejected records, in which a secret may not be where its pattern looks.
        """
        for index, field in enumerate(rows.schema):
            if field.name.endswith("labels") and len(rows):
                labels = pa.concat_arrays(rows[index].chunks)
                masked = self._mask_column(labels, found, are_bad) if len(labels.keys) else labels
                if masked is not labels:
                    rows = rows.set_column(index, field, masked)
        return rows

    def _mask_column(self, labels: pa.MapArray, found: set[str], are_bad: bool) -> pa.MapArray:
        name, text = pl.col("name"), pl.col("text")
        entries = pl.DataFrame({"name": labels.keys, "text": labels.items})
        # Few texts can change the answer. Blanking the rest leaves one lookup for most labels.
        may_matter = text.str.contains(SECRET_TEXT) | text.str.contains(MAY_BE_JSON)
        lookups = entries.select(name, text=pl.when(may_matter).then(text).otherwise(pl.lit("")))
        is_secret = map_distinct(self.hides, lookups) & entries["text"].ne_missing(MASK)
        found.update(entries["name"].filter(is_secret).unique())
        if are_bad and self.secrecy.patterns:
            is_secret |= entries["text"].str.contains(MAY_BE_JSON)
        if not is_secret.any():
            return labels
        texts = entries["text"].scatter(is_secret.arg_true(), MASK).to_arrow()
        return pa.MapArray.from_arrays(
            labels.offsets,
            labels.keys,
            texts.cast(labels.type.item_type),
            labels.type,
            mask=labels.is_null(),
        )


def mask_rules(text: msgspec.Raw, labels: LabelSecrecy, suspects: Container[str]) -> msgspec.Raw:
    """Masks the secret values in a manifest's rules. Returns `text` itself if there are none.

    `suspects` are the patterns that have matched a secret.
    """
    rules, before = (json.loads(bytes(text), parse_float=Decimal) for _ in range(2))
    for options in (rules, *rules.get("overrides", ())):
        for entry in _entries_with_values(options):
            values = {name: value for name, value in entry.items() if name not in _NEVER_MASKED}
            pattern = entry["field"]
            if pattern in suspects or labels.secrecy.reveals_secret(pattern, _strings(values)):
                entry.update(dict.fromkeys(values, MASK))
        for selector in (options, *options.get("waivers", ())):
            when = selector.get("when", {})
            for name, texts in when.items():
                if any(labels.hides(name, text) for text in texts):
                    when[name] = [MASK]
    return text if rules == before else msgspec.Raw(_ENCODER.encode(rules))


def patterns_with_values(text: msgspec.Raw) -> list[str]:
    rules = json.loads(bytes(text), parse_float=Decimal)
    policies = (rules, *rules.get("overrides", ()))
    return [entry["field"] for options in policies for entry in _entries_with_values(options)]


def _entries_with_values(options: dict[str, Any]) -> list[dict[str, Any]]:
    return [entry for name in _OPTIONS_WITH_VALUES for entry in options.get(name, ())]


def _strings(members: dict[str, Any]) -> list[str]:
    lists = (value if isinstance(value, list) else [value] for value in members.values())
    return [item for items in lists for item in items if isinstance(item, str)]
