"""Keeps secrets out of what surrounds the rows: ids, labels and the manifest."""

import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa

from pipeline.base import pointers
from pipeline.base.errors import UsageError
from pipeline.base.patterns import PatternSet, literal_path
from pipeline.base.report_format import Secrets
from pipeline.base.vocabulary import MASK
from pipeline.read.layout import Feed, Layout
from pipeline.read.records.addresses import Addresses
from pipeline.read.records.presets import PRESETS
from pipeline.rules.conditions import CONDITIONS
from pipeline.rules.files import rules_in_force
from pipeline.rules.options import Override, Rules
from pipeline.rules.usage import Usage

_TELLING = [name for kind in CONDITIONS if kind.tells_values for name in kind.set_by]


def with_preset_secrets(rules: Rules, layout: Layout) -> Rules:
    """A preset's secrets are no part of the rules in force, whose hash would change with them."""
    if not (more := PRESETS[layout.preset].secret_fields if layout.preset else ()):
        return rules
    return rules.model_copy(update={"secret_fields": [*rules.secret_fields, *more]})


def secrets_of(rules: Rules, labels: set[str]) -> Secrets:
    fields: dict[str, list[dict[str, list[str]]]] = {}
    for _, policy in rules.policies():
        when = policy.when if isinstance(policy, Override) else {}
        for pattern in policy.secret_fields:
            fields.setdefault(pattern, []).append(_masked(when, labels))
    return Secrets(fields, sorted(labels))


def _masked(when: dict[str, list[str]], labels: Collection[str]) -> dict[str, list[str]]:
    return {name: [MASK] if name in labels else values for name, values in when.items()}


class SecretPointers:
    """Which JSON Pointers into a record reach a secret, under any override."""

    def __init__(self, rules: Rules, layout: Layout, feeds: list[Feed]) -> None:
        self._secrets = PatternSet(secrets_of(rules, set()).fields)
        arrays = (naming.field for _, policy in rules.policies() for naming in policy.arrays)
        self._named = PatternSet(arrays if self._secrets.patterns else (), subtrees=False)
        self._layout = layout
        self._addresses = [Addresses(layout, feed) for feed in feeds]

    def require_open_ids(self) -> None:
        """A record that is the document loses its id, which a final `/*` therefore leaves open."""
        for at in self._addresses:
            pointer = pointers.show(at.id or ())
            patterns = [
                one for path in at.paths_at(pointer) for one in self._secrets.covering(path)
            ]
            if any(not (at.is_document and pattern.endswith("/*")) for pattern in patterns):
                raise UsageError(
                    f"the id at {pointer} is one of secret_fields, and the report cannot hide ids;"
                    " take the id from elsewhere, or narrow the pattern"
                )

    def masked_labels(self, pairs: pa.Table, found: set[str]) -> pa.Table:
        """Adds the names of the labels that it masks to `found`."""
        if not (self._secrets.patterns and self._layout.labels):
            return pairs
        labels = pairs["labels"].combine_chunks()
        entries = list(zip(labels.keys.to_pylist(), labels.items.to_pylist(), strict=True))
        # Only an object or an array has to be looked into, so most labels are asked about once.
        questions = [(name, text if text.startswith(("{", "[")) else "") for name, text in entries]
        secret = {one for one in set(questions) if self._reaches_a_secret(*one)}
        if not secret:
            return pairs
        found.update(name for name, _ in secret)
        values = [
            MASK if question in secret else text
            for question, (_, text) in zip(questions, entries, strict=True)
        ]
        masked = pa.MapArray.from_arrays(labels.offsets, labels.keys, pa.array(values, pa.string()))
        return pairs.set_column(pairs.schema.get_field_index("labels"), "labels", masked)

    def _reaches_a_secret(self, label: str, container: str) -> bool:
        return label in self._layout.labels and any(
            self._is_secret(path)
            for pointer in _within(self._layout.labels[label], container)
            for at in self._addresses
            for path in at.paths_at(pointer)
        )

    def _is_secret(self, path: str) -> bool:
        """A pointer has an index where the patterns have an element's name, so it could be any."""
        return bool(self._named.matching_above(path) or self._secrets.covering(path))


def _within(pointer: str, value: object) -> Iterator[str]:
    """Yields a pointer and all below it. A pointer leads through text that holds JSON, too."""
    waiting = [(pointer, value)]
    while waiting:
        pointer, value = waiting.pop()
        yield pointer
        if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
            with suppress(ValueError, RecursionError):
                value = json.loads(value, parse_int=float)
        if isinstance(value, dict | list):
            members = value.items() if isinstance(value, dict) else enumerate(value)
            waiting += ((f"{pointer}/{pointers.escape(str(key))}", one) for key, one in members)


def rules_to_show(rules: Rules, secrets: Secrets, usage: Usage) -> dict[str, Any]:
    """The rules in force, less the conditions on secret paths and the values of secret labels."""
    shown, patterns = rules_in_force(rules), PatternSet(secrets.fields)

    def may_be_secret(pattern: str) -> bool:
        if path := literal_path(pattern):
            return bool(patterns.covering(path))
        return pattern in usage.secret_patterns or pattern not in usage.expectations_chosen

    for policy in (shown, *shown["overrides"]) if secrets.fields else ():
        for entry in policy.get("expect", ()):
            if may_be_secret(entry["field"]):
                entry.update({name: MASK for name in _TELLING if name in entry})
        for selector in (policy, *policy.get("waivers", ())):
            if "when" in selector:
                selector["when"] = _masked(selector["when"], secrets.labels)
    return shown
