"""Which labels are secret. A label is read from a record, so it may point into a document.

Masks what the rules in a manifest say of secret values.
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
from pipeline.secrets.masking import ask
from pipeline.secrets.secrecy import MAY_BE_JSON, Secrecy
from pipeline.syntax.patterns import Place
from pipeline.syntax.pointers import escape

_IN_A_THING = {
    "aws-shadow": r"(?=/(?:desired|reported|delta)(/.*))",
    "azure-twin": r"^/properties/(?:desired|reported)(/.*)",
    "ditto": r"^/features(/[^/]*)/(?:desiredP|p)roperties(/.*)",
    "kubernetes": r"^(/.*)",
}
"""For each preset: the groups of a match in a pointer make a path of the document."""


class LabelSecrecy:
    """`layout` is as in a manifest. A label that it lacks is a column of the inventory."""

    def __init__(self, secrets: Secrets, layout: Mapping[str, Any], *, has_feeds: bool) -> None:
        self.secrecy = Secrecy(secrets)
        self._outside = Secrecy(Secrets(not_secret=secrets.not_secret))
        """Patterns are about the documents. The defaults hold for the rest of a record too."""
        self._pointers: Mapping[str, str] = layout.get("labels", {})
        self._preset = layout.get("preset")
        self._sides = [
            pointer if pointer is not None else "" if has_feeds else f"/{side}"
            for side in SIDES
            if (pointer := layout.get(f"{side}_at")) is not None or not self._preset
        ]

    @classmethod
    def of_date(cls, secrets: Secrets, manifest: Manifest) -> "LabelSecrecy":
        has_feeds = any(given.get("feed", "pairs") != "pairs" for given in manifest.inputs)
        return cls(secrets, manifest.layout, has_feeds=has_feeds)

    def hides(self, name: str, text: str = "") -> bool:
        """With no text: whether it hides the label whatever that holds."""
        pointer = self._pointers.get(name, f"/{escape(name)}")
        if name in self._pointers and (paths := list(self.paths_at(pointer))):
            return any(
                self.secrecy.hides(Place(path), text)
                or (re.search(MAY_BE_A_VARIABLE, spelling) and not self.secrecy.shows(path))
                for path in paths
                for spelling in self.secrecy.spellings(path)
            )
        may_hold_a_document = text.startswith("{") and self.secrecy.may_be_within(text)
        return may_hold_a_document or self._outside.hides(Place(pointer), text)

    def paths_at(self, pointer: str) -> Iterator[str]:
        """Yields the paths of the documents that a pointer into a record may stand for."""
        for match in re.finditer(_IN_A_THING[self._preset], pointer, re.S) if self._preset else ():
            path = "".join(match.groups())
            # A `value` on the way may be an acknowledgement's, which is no part of the path.
            yield from {path, re.sub(r"/value(?=/)", "", path)}
        for side in self._sides:
            # A pointer finds a CSV file's column in any case.
            if f"{pointer}/".lower().startswith(f"{side}/".lower()):
                yield pointer[len(side) :]

    def mask(self, rows: pa.Table, found: set[str], *, are_bad: bool = False) -> pa.Table:
        """Masks each column of labels, and adds the names of the secret ones to `found`.

        Where records `are_bad`, nothing says that what the patterns mean lies where they look.
        """
        for index, field in enumerate(rows.schema):
            if field.name.endswith("labels") and len(rows):
                labels = pa.concat_arrays(rows[index].chunks)
                if (
                    len(labels.keys)
                    and (masked := self._masked(labels, found, are_bad)) is not labels
                ):
                    rows = rows.set_column(index, field, masked)
        return rows

    def _masked(self, labels: pa.MapArray, found: set[str], are_bad: bool) -> pa.MapArray:
        name, text = pl.col("name"), pl.col("text")
        entries = pl.DataFrame({"name": labels.keys, "text": labels.items})
        # Few texts can make a difference, so most labels are asked about once.
        may_matter = text.str.contains(SECRET_TEXT) | text.str.contains(MAY_BE_JSON)
        questions = entries.select(name, text=pl.when(may_matter).then(text).otherwise(pl.lit("")))
        is_secret = ask(self.hides, questions) & entries["text"].ne_missing(MASK)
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
