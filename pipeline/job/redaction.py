"""Keeps secrets out of what surrounds the rows: ids, labels and the manifest."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

import pyarrow as pa

from pipeline.base import pointers
from pipeline.base.errors import UsageError
from pipeline.base.patterns import Place, literal_path
from pipeline.base.report_format import Secrets
from pipeline.base.vocabulary import MASK
from pipeline.read.layout import Feed, Layout
from pipeline.read.records.addresses import Addresses
from pipeline.read.records.presets import PRESETS
from pipeline.rules.book import Overrides, Rulebook
from pipeline.rules.files import rules_in_force
from pipeline.rules.options import Override, Rules
from pipeline.rules.selectors import as_set
from pipeline.rules.usage import Usage
from pipeline.secrets.secrecy import Secrecy

When = dict[str, list[str]]

_OPENINGS = ("{", "[")


def with_preset_secrets(rules: Rules, layout: Layout) -> Rules:
    """A preset's secrets are no part of the rules in force, whose hash would change with them."""
    if not (more := PRESETS[layout.preset].secret_fields if layout.preset else ()):
        return rules
    return rules.model_copy(update={"secret_fields": [*rules.secret_fields, *more]})


class Redactor:
    """Goes by the secrets of every override, as a label may be what decides which apply."""

    def __init__(self, rules: Rules, layout: Layout, feeds: list[Feed]) -> None:
        """`rules` include the preset's secrets."""
        self._policies = [policy for _, policy in rules.policies()]
        self._rules = rules
        entries = (entry for policy in self._policies for entry in policy.arrays)
        self._arrays = sorted({entry.field for entry in entries if entry.gives_names})
        patterns = [pattern for policy in self._policies for pattern in policy.secret_fields]
        # A pointer has an index where the patterns have an element's name.
        self._secrecy, self._of_paths = Secrecy(patterns, self._arrays), Secrecy(patterns)
        self._pointers = layout.labels
        self._addresses = [Addresses(layout, feed) for feed in feeds]

    def require_open_ids(self) -> None:
        """A record that is the document loses its id, which a final `/*` therefore leaves open."""
        for at in self._addresses:
            pointer = pointers.show(at.id or ())
            covers = (self._secrecy.cover(Place(path)) for path in at.paths_at(pointer))
            patterns = (pattern for cover in covers for pattern in cover.any_value)
            if any(not (at.is_document and pattern.endswith("/*")) for pattern in patterns):
                raise UsageError(
                    f"the id at {pointer} is one of secret_fields, and the report cannot hide ids;"
                    " take the id from elsewhere, or narrow the pattern"
                )

    def masked_labels(self, rows: pa.Table, found: set[str], *, are_bad: bool = False) -> pa.Table:
        """Adds the names of the labels that it masks to `found`.

        Where records `are_bad`, nothing says that their secrets lie where they should.
        """
        if not (self._secrecy and self._pointers and len(rows)):
            return rows
        labels = pa.concat_arrays(rows["labels"].chunks)
        entries = list(zip(labels.keys.to_pylist(), labels.items.to_pylist(), strict=True))
        # Only an object or an array has to be looked into, so most labels are asked about once.
        questions = [(name, text if _may_be_json(text) else "") for name, text in entries]
        secret = {
            question
            for question in set(questions)
            if (are_bad and question[1]) or self._hides(*question)
        }
        if not secret:
            return rows
        found.update(() if are_bad else (name for name, _ in secret))
        values = [
            MASK if question in secret else text
            for question, (_, text) in zip(questions, entries, strict=True)
        ]
        masked = pa.MapArray.from_arrays(labels.offsets, labels.keys, pa.array(values, pa.string()))
        return rows.set_column(rows.schema.get_field_index("labels"), "labels", masked)

    def secrets(self, masked_labels: set[str]) -> Secrets:
        """Returns what the run hid. A label that points at a secret counts even if none had it."""
        labels = masked_labels | {
            name
            for name, pointer in self._pointers.items()
            if any(self._secrecy.hides(Place(path)) for path in self._paths_at(pointer))
        }
        fields: dict[str, list[When]] = {}
        for level, policy in enumerate(self._policies):
            when = self._masked(policy.when, labels) if isinstance(policy, Override) else {}
            for pattern in (*policy.secret_fields, *self._respelled(policy.secret_fields, level)):
                fields.setdefault(pattern, []).append(when)
        return Secrets(fields, sorted(labels), self._arrays)

    def _respelled(self, patterns: list[str], level: int) -> list[str]:
        """Readers know nothing of `rewrites`, so they also get the names as paths have them."""
        if not (patterns and self._arrays and self._book.respells):
            return []
        ruleset = self._book.ruleset(Overrides(as_set([level - 1] if level else [])))
        found = (
            self._book.place(ruleset, pattern).path
            for pattern in patterns
            if pattern.startswith("/")
        )
        return [pattern for pattern in found if pattern not in patterns]

    @cached_property
    def _book(self) -> Rulebook:
        return Rulebook(self._rules)

    def rules_to_show(self, rules: Rules, secrets: Secrets, usage: Usage) -> dict[str, Any]:
        """The rules in force, less all that they say of a secret's value, or a secret label's."""
        shown = rules_in_force(rules)
        policies = zip(self._policies, (shown, *shown["overrides"]), strict=True)
        for policy, options in policies if self._secrecy else ():
            for entry, members in zip(policy.expect, options.get("expect", ()), strict=True):
                is_in_use = entry.field in usage.expectations_chosen
                if entry.kind.tells_values and self._may_tell(
                    entry.field, entry.strings(), usage, is_in_use
                ):
                    members.update({name: MASK for name in entry.kind.set_by if name in members})
            for members in (*options.get("defaults", ()), *options.get("rewrites", ())):
                field, values = members["field"], members.keys() - {"field"}
                texts = (members[name] for name in values if isinstance(members[name], str))
                if self._may_tell(field, texts, usage, field in usage.path_patterns):
                    members.update(dict.fromkeys(values, MASK))
            for selector in (options, *options.get("waivers", ())):
                if "when" in selector:
                    selector["when"] = self._masked(selector["when"], set(secrets.labels))
        return shown

    def _may_tell(self, field: str, texts: Iterable[str], usage: Usage, is_in_use: bool) -> bool:
        """Takes an entry's pattern and its strings. An idle pattern might have matched a secret."""
        secrecy = self._of_paths
        if field in usage.secret_patterns or any(secrecy.within(field, text) for text in texts):
            return True
        if path := literal_path(field):
            return secrecy.hides(Place(path), "") or secrecy.hides(Place.of_any_shape(path))
        return not is_in_use

    def _masked(self, when: When, labels: set[str]) -> When:
        return {
            name: [MASK] if name in labels or any(self._hides(name, v) for v in values) else values
            for name, values in when.items()
        }

    def _hides(self, label: str, text: str) -> bool:
        return label in self._pointers and any(
            self._secrecy.hides(Place(path), value if isinstance(value, str) else None)
            for pointer, value in _within(self._pointers[label], text)
            for path in self._paths_at(pointer)
        )

    def _paths_at(self, pointer: str) -> Iterator[str]:
        return (path for at in self._addresses for path in at.paths_at(pointer))


def _may_be_json(text: str) -> bool:
    return text.lstrip().startswith((*_OPENINGS, '"'))


def _within(pointer: str, value: object) -> Iterator[tuple[str, object]]:
    """Yields a value and all in it, with their pointers. Those lead through JSON text, too."""
    waiting = [(pointer, value)]
    while waiting:
        pointer, value = waiting.pop()
        if isinstance(value, str) and value.lstrip().startswith(_OPENINGS):
            with suppress(ValueError, RecursionError):
                value = json.loads(value, parse_int=float)
        yield pointer, value
        if isinstance(value, dict | list):
            members = value.items() if isinstance(value, dict) else enumerate(value)
            waiting += (
                (f"{pointer}/{pointers.escape(str(key))}", member) for key, member in members
            )
