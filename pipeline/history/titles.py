"""A problem's title: one sentence that says which devices have what, and since when.

A title is stored in parts. Every other part is text from a device or the rules, so that Markdown
and the page can keep it text: `["", "pump-7", " lacks ", "/mode", ", since 03-01."]`.
"""

import math
import re
from collections.abc import Mapping
from datetime import date
from typing import TYPE_CHECKING, Any

import msgspec

from pipeline.history.tables import MILD_FACTOR
from pipeline.report.tables import MASK
from pipeline.support.formatting import format_count, format_number, format_side, shorten_values

if TYPE_CHECKING:
    import polars as pl

_Facts = Mapping[str, Any]

WORST_COLUMNS = (
    *("doc_id", "status", "target_type", "target_value", "observed_type", "observed_value"),
    *("delta", "allowed", "unit", "expected", "target_source", "peers", "agreeing", "last_agreed"),
)
"""The columns of the row that is furthest off, at the path that a problem's title describes."""
SOURCE_COLUMNS = (
    *("target_source", "peers", "agreeing", "last_agreed"),
    *("target_type", "target_value", "observed_type", "allowed"),
)
"""The columns that `describe_target_source` needs."""

_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_MAX_VALUES_NAMED = 6
_ROWS_AT_ONCE = 10_000
_JUST_OVER = 1.001
"""Under this many allowances a distance keeps all its digits, or it might look allowed."""


def make_titles(problems: "pl.DataFrame", run_date: date) -> "pl.Series":
    import polars as pl

    def parts(facts: _Facts) -> list[str]:
        pieces = _PLACEHOLDER.split(_title_pattern(facts, run_date))
        pieces[1::2] = [_fill_placeholder(name, facts) for name in pieces[1::2]]
        return pieces

    def titles_of_slice(rows: pl.DataFrame) -> pl.Series:
        names = rows.columns
        columns = (column.to_list() for column in rows)
        titles = [parts(dict(zip(names, row, strict=True))) for row in zip(*columns, strict=True)]
        # Polars makes a column of lists far faster from JSON than from Python's lists.
        texts = pl.Series(map(msgspec.json.encode, titles), dtype=pl.Binary).cast(pl.String)
        return texts.str.json_decode(pl.List(pl.String))

    none = pl.Series(dtype=pl.List(pl.String))
    slices = problems.drop("paths").iter_slices(_ROWS_AT_ONCE)
    return pl.concat([none, *map(titles_of_slice, slices)])


def describe_target_source(leaf: _Facts, run_date: date) -> str | None:
    """Says where the target of a row of the drift came from. None without layers or peers."""
    value = shorten_values(leaf["target_value"], None)[0]
    shown = format_side(leaf["target_type"], None) if value is None else value
    return _describe_majority(leaf, run_date, "its {}", shown) or leaf["target_source"]


def _title_pattern(facts: _Facts, run_date: date) -> str:
    """Returns the title with placeholders, as in `{doc_id} lacks {node}, since 03-01.`"""
    count = facts["devices"] or facts["recovered"]
    is_alike = facts["devices_at_path"] == count and facts["has_one_status"]
    peers = _describe_peers(facts, run_date, count, is_alike)
    source, began = _describe_source(facts, peers), _format_day(facts["began"], run_date)
    more = format_count(facts["node_count"] - 1, "more path") if facts["node_count"] > 1 else ""
    if facts["is_rollout"] and facts["accepted"] is None:
        has_one_target = facts["has_one_target"] and facts["target_value"] is not None
        moved = f"The target of {{node}} moved{' to {target}' if has_one_target else ''}{source}"
        progress = _describe_progress(facts, has_one_target)
        return f"{moved} on {began}{more and f', with {more}'}: {progress}."
    who, since = _describe_devices(facts, count), _describe_start(facts, began)
    if not facts["devices"]:
        ending = _describe_ending(facts)
        return f"The drift of {who} at {{node}}{more and f' and {more}'}, {since}, {ending}."
    if is_alike:
        what = _describe_fault(facts, count, names_target=peers is not None)
        if facts["expected"] not in (None, MASK) and facts["observed_type"] is not None:
            what += ", expected {expected}"
        what += source
        what += more and f", and differ{'s' if count == 1 else ''} at {more}"
    else:
        what = f"differ at {{node}}{source}{more and f' and {more}'}"
    if facts["cause"] == "waiver" and not facts["reopenings"]:
        since += ", when a waiver ended"
    return f"{who} {what}, {since}{_describe_distance(facts, count)}."


def _describe_devices(facts: _Facts, count: int) -> str:
    if count == 1:
        return "{doc_id}"
    if facts["label"] is None:
        return format_count(count, "device")
    share = "all" if facts["with_label"] == count else f"{100 * facts['with_label'] // count}%"
    values = len(facts["label_values"])
    is_short = values <= _MAX_VALUES_NAMED
    label = "{label} {label_values}" if is_short else f"one of {values} values of {{label}}"
    return f"{format_count(count, 'device')}, {share} with {label},"


def _describe_fault(facts: _Facts, count: int, names_target: bool) -> str:
    """Says what is wrong, for devices that all have one status at one path."""
    has, is_expected = "has" if count == 1 else "have", facts["expected"] is not None
    is_unexpected = facts["status"] == "unexpected_in_observed"
    has_one_target = facts["has_one_target"] and facts["target_value"] is not None
    if facts["status"] == "missing_in_observed":
        return "lacks {node}" if count == 1 else "lack {node}"
    if facts["is_in_subtree"]:
        return f"{has} an unexpected {{node}}"
    if facts["target_type"] == facts["observed_type"] == "array" and not is_expected:
        return f"{has} the elements of {{node}} in another order"
    if facts["observed_value"] == MASK:
        return f"{has} {'an unexpected' if is_unexpected else 'the wrong'} secret at {{node}}"
    if count == 1 or (facts["has_one_value"] and facts["observed_value"] is not None):
        found = f"{has} {{observed}} at {{node}}"
        if is_expected or names_target:
            return found
        if is_unexpected:
            return f"{found}, which is unexpected"
        return f"{found}, not {{target}}" if count == 1 or has_one_target else found
    if facts["status"] == "type_mismatch":
        return "have another type at {node}"
    if is_unexpected:
        return "have an unexpected {node}"
    if facts["size"] is not None or is_expected:
        return "are out of tolerance at {node}"
    if names_target:
        return "have other values at {node}"
    if has_one_target:
        return "have other values than {target} at {node}"
    return "are off their targets at {node}"


def _describe_source(facts: _Facts, peers: str | None) -> str:
    if facts["expected"] is not None:
        return ""
    if facts["target_source"] not in (None, "peers"):
        others = "" if facts["has_one_source"] else " and other layers"
        return f" (set by {{target_source}}{others})"
    return f" ({peers})" if peers else ""


def _describe_peers(facts: _Facts, run_date: date, count: int, is_alike: bool) -> str | None:
    has_one_target = facts["has_one_target"] and facts["target_value"] is not None
    if count == 1:
        whose = "its {}"
    elif is_alike and facts["has_one_majority"] and (has_one_target or not facts["target_type"]):
        whose = "their {}"
    else:
        whose = "the {} of {{doc_id}}"
    return _describe_majority(facts, run_date, whose, "{target}")


def _describe_majority(leaf: _Facts, run_date: date, whose: str, target: str) -> str | None:
    """As in "23 of its 24 peers have 4.5", or for a held target "its peers had 4.5 until 03-01".

    `whose` is a pattern such as `its {}`. Returns None if the target is not from peers.
    """
    is_held = leaf["last_agreed"] is not None
    if not is_held and (leaf["agreeing"] is None or leaf["peers"] is None):
        return None
    has_no_one_value = leaf.get("is_in_subtree") or leaf["target_value"] == MASK
    if leaf["observed_type"] is None and (not leaf["target_type"] or has_no_one_value):
        what = "had it" if is_held else "have it"
    elif not leaf["target_type"]:
        what = "lacked it" if is_held else "lack it"
    elif leaf["target_value"] == MASK:
        what = "agreed" if is_held else "share another"
    else:
        what = f"{'had' if is_held else 'have'} {'about ' if leaf['allowed'] else ''}{target}"
    if is_held:
        return f"{whose.format('peers')} {what} until {_format_day(leaf['last_agreed'], run_date)}"
    peers = whose.format(f"{leaf['peers']:,} peers")
    return f"{leaf['agreeing']:,} of {peers} {what}"


def _describe_progress(facts: _Facts, has_one_target: bool) -> str:
    lagging, followed = facts["devices"], facts["followed"]
    if lagging and not has_one_target:
        return (
            f"{format_count(lagging, 'device')} {'has' if lagging == 1 else 'have'} yet to follow"
        )
    reached = followed + (lagging or facts["unrepaired"])
    share = f"{followed:,} of {format_count(reached, 'device')}"
    if lagging or followed == reached:
        return f"{share} {'has' if reached == 1 else 'have'} followed"
    return f"{share} had followed when it {'moved again' if facts['by_target'] else 'ended'}"


def _describe_start(facts: _Facts, began: str) -> str:
    may_be_older = facts["first_sighting"] and facts["first_sighting"] <= facts["began"]
    since = f"since {began}{' or earlier' if may_be_older else ''}"
    has_come_back = facts["reopenings"] and facts["began"] == facts["opened"]
    return f"on and off {since}" if has_come_back else since


def _describe_ending(facts: _Facts) -> str:
    if facts["accepted"] is not None:
        return "was accepted: {accepted}"
    if facts["by_silence"] == facts["endings"] > 0:
        return "is no longer reported"
    return _describe_cause(facts) + ("; some is no longer reported" if facts["by_silence"] else "")


def _describe_cause(facts: _Facts) -> str:
    if facts["ended_by"] == "device":
        return "was repaired" if facts["by_device"] == facts["endings"] else "was mostly repaired"
    if facts["ended_by"] == "target":
        return "ended as the target moved to meet it"
    if facts["ended_by"] == "rules":
        return "was ended by the rules"
    return "is closed" if facts["by_silence"] else "is closed; the cause is mixed or not known"


def _describe_distance(facts: _Facts, count: int) -> str:
    delta, allowed = facts["delta"], facts["allowed"]
    # The title of a problem with several paths leaves out a mild reading.
    is_notable = facts["node_count"] == 1 or (facts["size"] or 0) >= MILD_FACTOR
    if not (delta and math.isfinite(delta) and is_notable):
        return ""
    is_just_over = allowed is not None and abs(delta) < _JUST_OVER * allowed
    distance = repr(abs(delta)) if is_just_over else _format_number(abs(delta))
    text = f"{': ' if count == 1 else '; the worst is {doc_id}, '}{distance}"
    text += f"{'' if facts['unit'] is None else ' {unit}'} {'over' if delta > 0 else 'under'}"
    if not allowed:
        return text
    times = math.floor(min(abs(delta) / allowed, 1e300) * 10 + 1e-9) / 10
    if times <= 1:
        return f"{text}, just over what is allowed"
    return f"{text}, {_format_number(times if times < 10 else times // 1)} times what is allowed"


def _format_number(number: float) -> str:
    """Rounds to four digits. Under 1e15, all the digits before the point are kept."""
    return format_number(round(number, 0) if 1000 <= number < 1e15 else float(f"{number:.4g}"))


def _format_day(day: date, run_date: date) -> str:
    return day.isoformat().removeprefix(f"{run_date.year:04}-")


def _fill_placeholder(name: str, facts: _Facts) -> str:
    if name in ("target", "observed"):
        text = shorten_values(facts["target_value"], facts["observed_value"])[name == "observed"]
        is_bare = text is not None and (facts["is_rollout"] or not facts[f"{name}_type"])
        return str(text) if is_bare else format_side(facts[f"{name}_type"], text)
    if name == "label_values":
        return ", ".join(facts[name])
    return "--target" if (name, facts[name]) == ("target_source", "target") else str(facts[name])
