"""The paths at which an expectation with no wildcard demands a row, as the documents spell them.

Mostly that is the pattern itself. But where case folding names the elements of `/services`,
`/services/Telnet` demands `/services/telnet`, unless a pair has an object there, whose keys stay
exact. And `/users/root/ssh` demands `/users/root~#2/ssh` too, of a pair that has a second root.
So a demand may depend on what a pair has at another path, its `anchor`.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.base.arrays.codes import Ints, encode_objects
from pipeline.base.patterns import Place, first_use
from pipeline.base.pointers import ancestors
from pipeline.engine.batch_rules import BatchRules


class _Demand(NamedTuple):
    place: Place
    anchor: str = ""
    anchor_is: Literal["anything", "there", "object", "no object"] = "anything"
    unless: str = ""
    """A pair that has this path is spared."""


_SCHEMA = {
    "code": pl.Int32,
    "path": pl.String,
    "names": pl.UInt64,
    "folded": pl.UInt64,
    "anchor": pl.String,
    "anchor_is": pl.String,
    "unless": pl.String,
}


class Required(NamedTuple):
    code_of_ruleset: Ints
    demands: pl.DataFrame
    """Sorted by `code`, which the rulesets with the same demands share."""


def required_paths(rules: BatchRules, paths: pa.Array) -> Required | None:
    """`paths` are those that the batch's documents have."""
    if not any(ruleset.required_paths for ruleset in rules.rulesets):
        return None
    rulesets = [ruleset.of_the_file for ruleset in rules.rulesets]
    keys = [(ruleset.required_paths, ruleset.naming_options()) for ruleset in rulesets]
    code_of_ruleset, distinct = encode_objects(keys)
    examples = dict(zip(keys, rulesets, strict=True))
    later_uses = defaultdict[str, list[str]](list)
    for element in paths.filter(pc.match_substring(paths, "~#")).to_pylist():
        if first_use(element) != element:
            later_uses[first_use(element)].append(element)
    rows = [
        (code, *demand.place[:3], *demand[1:])
        for code, key in enumerate(distinct)
        for path in sorted(examples[key].required_paths)
        for demand in _demands(path, rules.book.place(examples[key], path), later_uses)
    ]
    return Required(code_of_ruleset, pl.DataFrame(rows, _SCHEMA, orient="row"))


def _demands(
    written: str, place: Place, later_uses: Mapping[str, Sequence[str]]
) -> Iterator[_Demand]:
    if place.path == written:
        yield _Demand(place)
    else:
        array = next(above for above in ancestors(place.path) if written.startswith(f"{above}/"))
        # A rewrite may change a name that it has made, so the pattern may be right as it stands.
        element = "/".join(written.split("/")[: array.count("/") + 2])
        yield _Demand(place, array, "no object", unless=element)
        yield _Demand(place._replace(path=written), element, "there")
        yield _Demand(Place(written), array, "object")
    for first in (place.path, *ancestors(place.path)) if later_uses else ():
        for element in later_uses.get(first, ()):
            path = element + place.path.removeprefix(first)
            yield _Demand(place._replace(path=path), element, "there")
