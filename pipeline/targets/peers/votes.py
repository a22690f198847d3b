"""Counts, a batch at a time, which paths and values the devices of each group have."""

import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.engine.arrays import Ints, encode_rows
from pipeline.engine.batch_rules import MARKS, BatchRules
from pipeline.engine.compare import exploded
from pipeline.engine.explode.agreed import GROUP, Agreement, GroupTerms
from pipeline.engine.explode.documents import NO_VALUE
from pipeline.engine.explode.table import LongTable
from pipeline.engine.frames import by_rule, codes_of, for_every_pair, in_parts
from pipeline.engine.judge.checking import meanings_of
from pipeline.engine.judge.secret_rows import hides_of, secret_elements, secret_values
from pipeline.read.outcomes import FeedTally
from pipeline.read.pairing.shards import Shard, open_shard
from pipeline.rules.book import Overrides, Rulebook, rulebook_of
from pipeline.rules.checks.numbers import Numbers
from pipeline.rules.ruleset import Rule
from pipeline.secrets.masking import are_among, are_secret
from pipeline.support.storage import Location
from pipeline.targets.peers.groups import Groups, Part, PartWriter, leaves_of
from pipeline.targets.settings import FEWEST_VOTERS

_PLACE = pa.schema({"group_id": pa.int32(), "path": pa.large_string()})
PATH_VOTES = pa.schema(
    [
        *_PLACE,
        *((name, pa.uint32()) for name in ("holders", "leaves", "objects", "arrays", "numbers")),
        *((name, pa.uint64()) for name in MARKS),
        *((name, pa.bool_()) for name in ("is_secret", "has_secret_name")),
        *((name, pa.large_string()) for name in ("floor", "ratio")),
    ]
)
"""One row is a batch, a group and a path: how many devices have what there, and its tolerance."""
VALUE_VOTES = pa.schema(
    [
        *_PLACE,
        *((name, pa.large_string()) for name in ("type", "value", "meaning")),
        ("number", pa.float64()),
        ("devices", pa.uint32()),
    ]
)
"""One row is a batch, a group, a path and a leaf as it was written. `meaning` is the same for equal
leaves, and `number` is set where there is a tolerance.
"""

_PLACE_KEY = ["group", "path"]
_KIND = [*_PLACE_KEY, "type", "rule_id"]
_IS_LEAF = pl.col("slot") != NO_VALUE


@dataclass(frozen=True)
class VoteTask:
    shard: Shard
    groups: Groups
    rules: bytes
    shares: int
    """Into how many parts the votes go, by their group and path, each added up by itself."""
    out: Location


class Turnout(NamedTuple):
    path_votes: dict[int, Part]
    value_votes: dict[int, Part]
    voters: Counter[int]
    """By the number of the group."""
    out_of_range: list[str]
    """The devices with a number beyond a double. They get no vote, and so have to be rejected."""


class _Votes(NamedTuple):
    paths: pl.DataFrame
    values: pl.DataFrame
    words: pa.Array
    """Those of the enum `path`."""
    voters: Ints
    """The group of each device that voted."""
    out_of_range: list[str]


def count_votes(task: VoteTask) -> Turnout:
    book, voters, out_of_range = rulebook_of(task.rules), Counter[int](), list[str]()
    # The numbers for an array's secret names are given out together, so its paths stay together.
    by_first_key = bool(book.namings)
    with (
        PartWriter(task.out.suffixed("-paths"), PATH_VOTES) as paths,
        PartWriter(task.out.suffixed("-values"), VALUE_VOTES) as values,
    ):
        for batch, _ in open_shard(task.shard, FeedTally()):
            codes, groups = task.groups.of(batch)
            numbers = np.array([group.number for group in groups], np.int32)
            batch = batch.append_column(GROUP, pa.array(codes))
            has_enough = np.array([group.voters >= FEWEST_VOTERS for group in groups], np.bool_)
            fewest_leaves = np.array([group.fewest_leaves for group in groups]).take(codes)
            batch = batch.filter(has_enough.take(codes) & (leaves_of(batch) >= fewest_leaves))
            overrides = [group.overrides for group in groups]
            for votes in in_parts(batch, partial(_votes, overrides=overrides, book=book)):
                share_of_path = _hashes(votes.words, by_first_key=by_first_key)
                for writer, rows in ((paths, votes.paths), (values, votes.values)):
                    group_id = numbers.take(rows["group"].to_numpy())
                    part = group_id + share_of_path.take(codes_of(rows["path"]))
                    writer.write(rows.with_columns(group_id=group_id, part=part % task.shares))
                voters.update(numbers.take(votes.voters).tolist())
                out_of_range += votes.out_of_range
        return Turnout(paths.finish(), values.finish(), voters, out_of_range)


def _hashes(paths: pa.Array, *, by_first_key: bool) -> Ints:
    """Polars' own hash may differ between the machines of a cluster."""
    keys = pc.replace_substring_regex(paths, "(?s)^(/[^/]*).*", r"\1") if by_first_key else paths
    return np.fromiter(map(zlib.crc32, keys.cast(pa.large_binary()).to_pylist()), np.int64)


def _votes(pairs: pa.Table, overrides: Sequence[Overrides], book: Rulebook) -> _Votes:
    """Each device's own rules name its paths. Those of its group say what is ignored, or equal."""
    own_rules, _, table = exploded(pairs, book, Agreement([GroupTerms()] * len(overrides)))
    of_groups = BatchRules.of_overrides(book, overrides)
    of_groups.written = own_rules.written
    group_of_pair = pairs[GROUP].to_numpy()
    nodes, rules = _nodes(table, group_of_pair, of_groups)
    is_voter = ~np.isin(np.arange(len(pairs)), list(table.faults))

    leaves = _leaves(nodes, table)
    values = _counted(leaves, nodes, rules)
    beyond = leaves.join(values.filter(pl.col("meaning").is_null()), ["kind", "value"], "semi")[
        "pair"
    ].unique()
    if len(beyond):
        is_voter[beyond] = False
        values = _counted(leaves.filter(is_voter[leaves["pair"]]), nodes, rules)

    devices = np.bincount(table.template_of_pair, is_voter).astype(np.uint32)
    nodes = nodes.with_columns(devices=devices.take(nodes["template"].to_numpy()))
    paths = _by_path(nodes, values, rules)
    secret = values.filter(are_secret([values], hides_of(values, rules), book.secrecy))
    paths = _flagged(paths, secret, "is_secret")
    if book.respells:
        paths = _flagged(paths, _secret_by_own_rules(nodes, table, own_rules), "is_secret")
    named = secret_values(table, own_rules)
    elements = secret_elements(table, own_rules, named)
    for found, flag in ((named, "is_secret"), (elements, "has_secret_name")):
        if found is not None:
            group = group_of_pair.take(found["pair"].to_numpy())
            paths = _flagged(paths, found.select(group=group, path=pl.last()), flag)
    ids = pairs["doc_id"].take(beyond.to_arrow()).to_pylist()
    return _Votes(paths, values, table.paths, group_of_pair[is_voter], ids)


def _nodes(
    table: LongTable, group_of_pair: Ints, of_groups: BatchRules
) -> tuple[pl.DataFrame, list[Rule]]:
    """Returns the rows of each template with its `group` and `rule_id`, and the rules.

    An ignored container stays, as what lies in it need not be ignored.
    """
    nodes = table.with_marks(table.observed)
    group = table.of_templates(group_of_pair).take(nodes["template"].to_numpy())
    rule_id, rules = of_groups.compared(of_groups.of_pair.take(group), nodes, table.paths)
    no_marks = {name: pl.lit(0, pl.UInt64) for name in MARKS if name not in nodes}
    nodes = nodes.with_columns(group=group, rule_id=rule_id, **no_marks)
    is_ignored = pl.Series(by_rule((rule.ignored for rule in rules), nodes))
    return nodes.filter(~(_IS_LEAF & is_ignored)), rules


def _leaves(nodes: pl.DataFrame, table: LongTable) -> pl.DataFrame:
    """Returns each `pair` and `value`. Its `kind` is a row of `nodes` that stands for it."""
    codes, examples = encode_rows(*(codes_of(nodes[name]) for name in _KIND))
    leaves = nodes.select("template", "slot", kind=examples.take(codes).astype(np.uint32))
    leaves = for_every_pair(leaves.filter(_IS_LEAF), "template", table.template_of_pair)
    pair, slot = leaves["pair"].to_numpy(), leaves["slot"].to_numpy()
    return leaves.select("pair", "kind", value=table.documents.values_of("observed", pair, slot))


def _counted(leaves: pl.DataFrame, nodes: pl.DataFrame, rules: Sequence[Rule]) -> pl.DataFrame:
    values = leaves.group_by("kind", "value").len("devices")
    values = values.hstack(nodes[_KIND][values["kind"]])
    meaning = meanings_of(values, rules)
    has_tolerance = by_rule(
        (tolerance.floor or tolerance.ratio for tolerance in map(_tolerance, rules)), values
    )
    number = pl.when(pl.Series(has_tolerance)).then(meaning.cast(pl.Float64, strict=False))
    return values.with_columns(meaning=meaning, number=number.fill_nan(None))


def _tolerance(rule: Rule) -> Numbers:
    return next(check for check in rule.checks if isinstance(check, Numbers))


def _by_path(nodes: pl.DataFrame, values: pl.DataFrame, rules: Sequence[Rule]) -> pl.DataFrame:
    devices, type_ = pl.col("devices"), pl.col("type")
    paths = (
        nodes.filter(devices > 0)
        .group_by(_PLACE_KEY)
        .agg(
            pl.col(MARKS).bitwise_or(),
            pl.col("rule_id").first(),
            holders=devices.sum(),
            leaves=(devices * _IS_LEAF).sum(),
            objects=(devices * (type_ == "object")).sum(),
            arrays=(devices * (type_ == "array")).sum(),
        )
    )
    numbers = values.drop_nulls("number").group_by(_PLACE_KEY).agg(numbers=devices.sum())
    tolerances = pl.DataFrame(
        [(str(tolerance.floor), str(tolerance.ratio)) for tolerance in map(_tolerance, rules)],
        {"floor": pl.String, "ratio": pl.String},
        orient="row",
    )
    paths = paths.hstack(tolerances[paths["rule_id"]]).join(numbers, _PLACE_KEY, "left")
    return paths.with_columns(is_secret=False, has_secret_name=False)


def _secret_by_own_rules(
    nodes: pl.DataFrame, table: LongTable, own_rules: BatchRules
) -> pl.DataFrame:
    """A device's own overrides may respell a name, and only they know what a pattern calls it."""
    ruleset = table.of_templates(own_rules.of_pair).take(nodes["template"].to_numpy())
    hides = own_rules.hides(ruleset, nodes, table.paths)
    values = nodes.with_columns(value=pl.lit(""))
    return nodes.filter(_IS_LEAF, are_secret([values], hides, own_rules.book.secrecy))


def _flagged(paths: pl.DataFrame, places: pl.DataFrame, flag: str) -> pl.DataFrame:
    return paths.with_columns((pl.col(flag) | are_among(paths, places[_PLACE_KEY])).alias(flag))
