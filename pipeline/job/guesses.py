"""Guesses, from the names of a record's fields, the flags that would have read it."""

import re
from collections.abc import Iterable

from pipeline.base import pointers
from pipeline.base.tally import Names
from pipeline.base.vocabulary import SIDES
from pipeline.job.preflight import CheckedJob
from pipeline.job.tally import RunTally
from pipeline.read.layout import Feed, Layout
from pipeline.read.records.presets import PRESETS
from pipeline.read.tally import FeedTally

_LIKELY_FIELDS = {
    "--target-at": re.compile(
        r"target|desired|expected|golden|intended|wanted|spec", re.IGNORECASE
    ),
    "--observed-at": re.compile(r"observed|reported|actual|measured|current", re.IGNORECASE),
    "--id-at": re.compile(
        r"^(id|name|serial|uuid|asset|device)$|^(doc|device|thing|asset).?(id|name)$", re.IGNORECASE
    ),
}


def likely_flags(layout: Layout, counted: FeedTally, feed: Feed) -> str:
    fields, inner = counted.fields_found, counted.inner_fields
    sides = SIDES if feed == "pairs" else [feed]
    flags = " ".join(_guess(f"--{side}-at", fields, inner) for side in sides)
    # A shadow has its sides in its state, and a device twin in its properties.
    if "POINTER" in flags or re.search("/(state|properties)/(desired|reported)", flags):
        for name, preset in PRESETS.items():
            if name != layout.preset and not set(fields).isdisjoint(preset.telltales):
                return f"--preset {name}"
    id_flag = _guess("--id-at", fields)
    knows_its_ids = layout.id_at or layout.id_from_path or layout.preset or "doc_id" in fields
    return flags if knows_its_ids or "POINTER" in id_flag else f"{flags} {id_flag}"


def likely_id_flag(checked: CheckedJob, tally: RunTally) -> str:
    feeds = tally.all_feeds()
    has_a_file_each = 1 < feeds.records == sum(map(len, checked.files.values()))
    return "--id-from-path" if has_a_file_each else _guess("--id-at", feeds.fields_found)


def _guess(flag: str, fields: Names, inner: Iterable[str] = ()) -> str:
    """`inner` are pointers to the members of those fields."""
    found = (*(pointers.show((name,)) for name in fields), *inner)
    likely = (one for one in found if _LIKELY_FIELDS[flag].search(one.rpartition("/")[2]))
    return f"{flag} {next(likely, 'POINTER')}"
