"""Loads and merges rules from files and mappings, and packs them for manifests and workers."""

import hashlib
import os
import pickle
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import Any, cast

import msgspec

from pipeline.report.format import Secrets
from pipeline.rules import FileOrOptions, RulesSource
from pipeline.rules.book import Rulebook
from pipeline.rules.options import Rules
from pipeline.rules.validation import (
    merge_expectations,
    parse_file,
    require_labels,
    validate_rules,
)
from pipeline.rules.values import MEMBERS
from pipeline.support.storage import Location

_CANONICAL_JSON = msgspec.json.Encoder(decimal_format="number", order="sorted")


def load_rules(source: RulesSource, labels: Collection[str] | None) -> Rules:
    """Loads and merges files or mappings. An override or a waiver may use only `labels`."""
    return merge_rules([_load_source(given, labels) for given in _list_sources(source)])


def merge_rules(each: Sequence[Rules]) -> Rules:
    """Merges sets of rules. Each overlays those before it."""
    if len(each) == 1:
        return each[0]
    options: dict[str, Any] = {}
    for rules in each:
        # There may be thousands of waivers. Passed as models, they are not validated again.
        waivers = {"waivers": rules.waivers} if rules.waivers else {}
        for name, value in (_dump_given(rules, exclude=set(waivers)) | waivers).items():
            options[name] = _merge_option(options.get(name), value)
    return validate_rules(options, "the sum of the rules files")


def rules_files(source: RulesSource) -> list[Location]:
    return [Location.of(given) for given in _list_sources(source) if not isinstance(given, Mapping)]


def rules_in_force(rules: Rules) -> dict[str, Any]:
    """Returns every option with its value. An override has only the options that it sets.

    In an override, a default would count as set. The paths and values that waivers are pinned to
    are left out, as any of them may be secret.
    """
    pins = {"waivers": {"__all__": {"observed", "absent"}}}
    return Rules().model_dump() | _dump_given(rules, pins | {"overrides": {"__all__": pins}})


def rules_hash(rules: Rules) -> str:
    """Returns a hash that is equal for rules that judge alike. New options will not change it."""
    defaults = Rules().model_dump()
    # `not_secret` changes what is shown, and no verdict.
    given = _dump_given(rules, exclude={"not_secret"})
    changed = {name: value for name, value in given.items() if value != defaults[name]}
    return hashlib.sha256(_CANONICAL_JSON.encode(changed)).hexdigest()


def pack_rules(rules: Rules, secrets: Secrets | None = None) -> bytes:
    """Serialises rules for a task. A worker caches its rulebook by these bytes."""
    return pickle.dumps((rules, secrets))


@lru_cache(maxsize=1)
def unpack_rulebook(packed: bytes) -> Rulebook:
    return Rulebook(*pickle.loads(packed))


def _merge_option(earlier: Any, later: Any) -> Any:
    """Merges one option: a list is appended, a scalar replaces. `allow_unexpected` is either:

    >>> [_merge_option(earlier, ["/a"]) for earlier in (False, ["/b"], "members", True)]
    [['/a'], ['/b', '/a'], ['members', '/a'], True]
    """
    if not (earlier and isinstance(later, list)) or MEMBERS in later:
        return later
    if earlier is True or not later:
        return earlier
    return [earlier, *later] if earlier == MEMBERS else earlier + later


def _dump_given(rules: Rules, exclude: Any = None) -> dict[str, Any]:
    return rules.model_dump(exclude_unset=True, exclude_none=True, by_alias=True, exclude=exclude)


def _list_sources(source: RulesSource) -> Sequence[FileOrOptions]:
    return [source] if isinstance(source, str | os.PathLike | Mapping) else source or []


def _load_source(source: FileOrOptions, labels: Collection[str] | None) -> Rules:
    if isinstance(source, Mapping):
        data, origin = cast(object, dict(source)), "the set of rules"
    else:
        file = Location.of(source)
        data, origin = parse_file(file, "rules file"), f"the rules file {file}"
    rules = merge_expectations(validate_rules(data, origin), origin)
    if labels is not None:
        require_labels(rules, labels, origin)
    return rules
