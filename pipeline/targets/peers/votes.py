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
from pipeline.engine.batch_rules import NAME_BITS, BatchRules
from pipeline.engine.compare import reshape_and_explode
from pipeline.engine.explode.agreed import PEER_GROUP, AgreedTargets, GroupSettings
from pipeline.engine.explode.documents import NO_VALUE
from pipeline.engine.explode.table import LongTable
from pipeline.engine.frames import codes_of, flag_by_rule, repeat_for_pairs, run_in_partitions
from pipeline.engine.judge.checking import meanings_of
from pipeline.engine.judge.secret_rows import find_secret_elements, find_secret_values, hides_of
from pipeline.read.outcomes import FeedTally
from pipeline.read.pairing.shards import Shard, open_shard
from pipeline.rules.book import OverrideBits, Rulebook
from pipeline.rules.checks.numbers import Numbers
from pipeline.rules.files import unpack_rulebook
from pipeline.rules.ruleset import Rule
from pipeline.secrets.masking import are_among, are_secret
from pipeline.support.storage import Location
from pipeline.targets.peers.groups import (
    PartitionWriter,
    ScratchPartition,
    ShardGroups,
    count_observed_leaves,
)
from pipeline.targets.settings import MIN_VOTERS

_KEY_SCHEMA = pa.schema({"group_id": pa.int32(), "path": pa.large_string()})
PATH_VOTES = pa.schema(
    [
        *_KEY_SCHEMA,
        *((name, pa.uint32()) for name in ("holders", "leaves", "objects", "arrays", "numbers")),
        *((name, pa.uint64()) for name in NAME_BITS),
        *((name, pa.bool_()) for name in ("is_secret", "has_secret_name")),
        *((name, pa.large_string()) for name in ("floor", "ratio")),
    ]
)
"""One row is a batch, a group and a path: the devices with each kind of node, and the tolerance."""
VALUE_VOTES = pa.schema(
    [
        *_KEY_SCHEMA,
        *((name, pa.large_string()) for name in ("type", "value", "meaning")),
        ("number", pa.float64()),
        ("devices", pa.uint32()),
    ]
)
"""One row is a batch, a group, a path and a leaf as it was written. `meaning` is the same for equal
leaves, and `number` is set where there is a tolerance.
"""

_KEY = ["group", "path"]
_LEAF_KIND = [*_KEY, "type", "rule_id"]
_IS_LEAF = pl.col("slot") != NO_VALUE


@dataclass(frozen=True)
class VoteTask:
    shard: Shard
    groups: ShardGroups
    rules: bytes
    partitions: int
    """The votes are hashed by group and path into this many partitions."""
    out: Location


class ShardVotes(NamedTuple):
    path_votes: dict[int, ScratchPartition]
    value_votes: dict[int, ScratchPartition]
    voters: Counter[int]
    """The number of devices that voted, by group number."""
    out_of_range: list[str]
    """The devices with a number too large for a double. They do not vote, and are rejected."""


class _BatchVotes(NamedTuple):
    paths: pl.DataFrame
    values: pl.DataFrame
    categories: pa.Array
    """The categories of the enum column `path`."""
    voters: Ints
    """The group of each device that voted."""
    out_of_range: list[str]


def count_votes(task: VoteTask) -> ShardVotes:
    book, voters, out_of_range = unpack_rulebook(task.rules), Counter[int](), list[str]()
    # An array's secret element names are numbered together, so its paths must share a partition.
    by_first_key = bool(book.namings)
    with (
        PartitionWriter(task.out.add_suffix("-paths"), PATH_VOTES) as paths,
        PartitionWriter(task.out.add_suffix("-values"), VALUE_VOTES) as values,
    ):
        for batch, _ in open_shard(task.shard, FeedTally()):
            codes, groups = task.groups.encode(batch)
            numbers = np.array([group.number for group in groups], np.int32)
            batch = batch.append_column(PEER_GROUP, pa.array(codes))
            has_enough = np.array([group.voters >= MIN_VOTERS for group in groups], np.bool_)
            min_leaves = np.array([group.min_leaves for group in groups]).take(codes)
            is_stub = count_observed_leaves(batch) < min_leaves
            batch = batch.filter(has_enough.take(codes) & ~is_stub)
            overrides = [group.overrides for group in groups]
            for votes in run_in_partitions(
                batch, partial(_count_batch, overrides=overrides, book=book)
            ):
                path_hashes = _hash_paths(votes.categories, by_first_key=by_first_key)
                for writer, rows in ((paths, votes.paths), (values, votes.values)):
                    group_id = numbers.take(rows["group"].to_numpy())
                    path_hash = path_hashes.take(codes_of(rows["path"]))
                    partition = (group_id + path_hash) % task.partitions
                    writer.write(rows.with_columns(group_id=group_id, partition=partition))
                voters.update(numbers.take(votes.voters).tolist())
                out_of_range += votes.out_of_range
        return ShardVotes(paths.finish(), values.finish(), voters, out_of_range)


def _hash_paths(paths: pa.Array, *, by_first_key: bool) -> Ints:
    # CRC-32, because Polars' own hash may differ between the machines of a cluster.
    keys = pc.replace_substring_regex(paths, "(?s)^(/[^/]*).*", r"\1") if by_first_key else paths
    return np.fromiter(map(zlib.crc32, keys.cast(pa.large_binary()).to_pylist()), np.int64)


def _count_batch(pairs: pa.Table, overrides: Sequence[OverrideBits], book: Rulebook) -> _BatchVotes:
    # A device's own rules name its paths. Its group's rules say what is ignored, and what is equal.
    own_rules, _, table = reshape_and_explode(
        pairs, book, AgreedTargets([GroupSettings()] * len(overrides))
    )
    group_rules = BatchRules.from_overrides(book, overrides)
    group_rules.written = own_rules.written
    group_of_pair = pairs[PEER_GROUP].to_numpy()
    nodes, rules = _nodes_with_rules(table, group_of_pair, group_rules)
    is_voter = ~np.isin(np.arange(len(pairs)), list(table.errors))

    leaves = _leaf_values(nodes, table)
    values = _count_values(leaves, nodes, rules)
    beyond_a_double = values.filter(pl.col("meaning").is_null())
    out_of_range = leaves.join(beyond_a_double, ["kind", "value"], "semi")["pair"].unique()
    if len(out_of_range):
        is_voter[out_of_range] = False
        values = _count_values(leaves.filter(is_voter[leaves["pair"]]), nodes, rules)

    devices = np.bincount(table.template_of_pair, is_voter).astype(np.uint32)
    nodes = nodes.with_columns(devices=devices.take(nodes["template"].to_numpy()))
    paths = _count_paths(nodes, values, rules)
    secret = values.filter(are_secret([values], hides_of(values, rules), book.secrecy))
    paths = _set_flag(paths, secret, "is_secret")
    if book.respells:
        paths = _set_flag(paths, _secret_by_own_rules(nodes, table, own_rules), "is_secret")
    named = find_secret_values(table, own_rules)
    elements = find_secret_elements(table, own_rules, named)
    for found, flag in ((named, "is_secret"), (elements, "has_secret_name")):
        if found is not None:
            group = group_of_pair.take(found["pair"].to_numpy())
            paths = _set_flag(paths, found.select(group=group, path=pl.last()), flag)
    ids = pairs["doc_id"].take(out_of_range.to_arrow()).to_pylist()
    return _BatchVotes(paths, values, table.paths, group_of_pair[is_voter], ids)


def _nodes_with_rules(
    table: LongTable, group_of_pair: Ints, group_rules: BatchRules
) -> tuple[pl.DataFrame, list[Rule]]:
    """Returns the rows of each template with their `group` and `rule_id`, and the rules.

    An ignored container stays, as its content need not be ignored.
    """
    nodes = table.with_name_bits(table.observed)
    group = table.per_template(group_of_pair).take(nodes["template"].to_numpy())
    rule_id, rules = group_rules.compared(group_rules.of_pair.take(group), nodes, table.paths)
    no_marks = {name: pl.lit(0, pl.UInt64) for name in NAME_BITS if name not in nodes}
    nodes = nodes.with_columns(group=group, rule_id=rule_id, **no_marks)
    is_ignored = pl.Series(flag_by_rule((rule.ignored for rule in rules), nodes))
    return nodes.filter(~(_IS_LEAF & is_ignored)), rules


def _leaf_values(nodes: pl.DataFrame, table: LongTable) -> pl.DataFrame:
    """Returns each leaf's `pair`, `value` and `kind`: a row of `nodes` with its `_LEAF_KIND`."""
    codes, examples = encode_rows(*(codes_of(nodes[name]) for name in _LEAF_KIND))
    leaves = nodes.select("template", "slot", kind=examples.take(codes).astype(np.uint32))
    leaves = repeat_for_pairs(leaves.filter(_IS_LEAF), "template", table.template_of_pair)
    pair, slot = leaves["pair"].to_numpy(), leaves["slot"].to_numpy()
    return leaves.select("pair", "kind", value=table.documents.values_of("observed", pair, slot))


def _count_values(leaves: pl.DataFrame, nodes: pl.DataFrame, rules: Sequence[Rule]) -> pl.DataFrame:
    values = leaves.group_by("kind", "value").len("devices")
    values = values.hstack(nodes[_LEAF_KIND][values["kind"]])
    meaning = meanings_of(values, rules)
    has_tolerance = flag_by_rule((one.floor or one.ratio for one in map(_tolerance, rules)), values)
    number = pl.when(pl.Series(has_tolerance)).then(meaning.cast(pl.Float64, strict=False))
    return values.with_columns(meaning=meaning, number=number.fill_nan(None))


def _tolerance(rule: Rule) -> Numbers:
    return next(check for check in rule.checks if isinstance(check, Numbers))


def _count_paths(nodes: pl.DataFrame, values: pl.DataFrame, rules: Sequence[Rule]) -> pl.DataFrame:
    devices, type_ = pl.col("devices"), pl.col("type")
    paths = (
        nodes.filter(devices > 0)
        .group_by(_KEY)
        .agg(
            pl.col(NAME_BITS).bitwise_or(),
            pl.col("rule_id").first(),
            holders=devices.sum(),
            leaves=(devices * _IS_LEAF).sum(),
            objects=(devices * (type_ == "object")).sum(),
            arrays=(devices * (type_ == "array")).sum(),
        )
    )
    numbers = values.drop_nulls("number").group_by(_KEY).agg(numbers=devices.sum())
    tolerances = pl.DataFrame(
        [(str(tolerance.floor), str(tolerance.ratio)) for tolerance in map(_tolerance, rules)],
        {"floor": pl.String, "ratio": pl.String},
        orient="row",
    )
    paths = paths.hstack(tolerances[paths["rule_id"]]).join(numbers, _KEY, "left")
    return paths.with_columns(is_secret=False, has_secret_name=False)


def _secret_by_own_rules(
    nodes: pl.DataFrame, table: LongTable, own_rules: BatchRules
) -> pl.DataFrame:
    """Returns the leaves that are secret by a device's own overrides, which may respell names."""
    ruleset = table.per_template(own_rules.of_pair).take(nodes["template"].to_numpy())
    hides = own_rules.hides(ruleset, nodes, table.paths)
    values = nodes.with_columns(value=pl.lit(""))
    return nodes.filter(_IS_LEAF, are_secret([values], hides, own_rules.book.secrecy))


def _set_flag(paths: pl.DataFrame, flagged: pl.DataFrame, flag: str) -> pl.DataFrame:
    return paths.with_columns((pl.col(flag) | are_among(paths, flagged[_KEY])).alias(flag))
