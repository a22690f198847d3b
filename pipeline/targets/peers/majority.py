"""Adds up the votes, and decides what each group agrees on. The SQL is in `sql/peers/`.

It works in DuckDB, which spills what does not fit: a fleet may have millions of distinct values.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from itertools import chain
from typing import TYPE_CHECKING

import pyarrow as pa

from pipeline.base.scratch_db import load, parted_by, read_batches, scratch_db, write_batches
from pipeline.base.sql_text import sql_file
from pipeline.base.storage import Location
from pipeline.read.pairing.batch import LABELS
from pipeline.read.pairing.shard import Shard
from pipeline.rules.checks.numbers import Numbers
from pipeline.targets.peers.groups import Groups, Key, find_groups
from pipeline.targets.peers.targets import PeerTargets
from pipeline.targets.peers.votes import PATH_VOTES, VALUE_VOTES, VoteTask, count_votes
from pipeline.targets.settings import FEWEST_PEERS, Peers
from pipeline.workers.pools import Workers

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_STEPS = ("places", "ballots", "modes", "medians", "near_medians", "decided")
_GROUPS = pa.schema(
    {"group_id": pa.int32(), "labels": LABELS, "devices": pa.int32(), "most": pa.int32()}
)
_ROWS_AT_ONCE = 1 << 16


def find_majorities(
    peers: Peers,
    shards: Sequence[Shard],
    rules: str,
    scratch: Location,
    workers: Workers,
    publish: Callable[[pa.Table], None],
) -> list[PeerTargets]:
    """Returns the targets of each shard. `publish` is given the rows of `peer_paths`."""
    keys, of_shards = find_groups(shards, peers.by, rules, workers)
    tasks = [
        VoteTask(shard, groups, rules, scratch / f"path-votes-{n}", scratch / f"value-votes-{n}")
        for n, (shard, groups) in enumerate(zip(shards, of_shards, strict=True))
    ]
    turnouts = workers.map("counting what peers have", count_votes, tasks)
    voters = Counter[int]()
    for turnout in turnouts:
        voters.update(turnout.voters)

    agreed: dict[int, Location] = {}
    with scratch_db(scratch) as db:
        load(db, "groups", [_large_groups(peers, keys, voters)])
        load(db, "groups_of_shards", _groups_of(of_shards))
        _decide(db, tasks)
        for rows in _batches(db, "peer_paths"):
            publish(pa.table(rows))
        for number, of_shard in parted_by("shard", _batches(db, "for_shards")):
            agreed[number] = scratch / f"agreed-{number}"
            write_batches(agreed[number], of_shard)
    return [
        PeerTargets(task.groups, agreed.get(number), frozenset(turnout.out_of_range))
        for number, (task, turnout) in enumerate(zip(tasks, turnouts, strict=True))
    ]


def _large_groups(peers: Peers, keys: Sequence[Key], voters: Counter[int]) -> pa.Table:
    rows = [
        {
            "group_id": number,
            "labels": list(zip(peers.by, keys[number], strict=True)),
            "devices": devices,
            "most": math.ceil(peers.agreement * devices),
        }
        for number, devices in voters.items()
        if devices >= FEWEST_PEERS
    ]
    return pa.Table.from_pylist(rows, _GROUPS)


def _groups_of(shards: Sequence[Groups]) -> Iterator[pa.Table]:
    schema = pa.schema({"shard": pa.int32(), "group_id": pa.int32()})
    yield schema.empty_table()
    for number, groups in enumerate(shards):
        ids = [group.number for group in groups.by_key.values()]
        yield pa.table([[number] * len(ids), ids], schema=schema)


def _decide(db: "DuckDBPyConnection", tasks: Sequence[VoteTask]) -> None:
    """Fills the table `decided`."""
    streams = {
        "path_votes": (PATH_VOTES, [task.path_votes for task in tasks]),
        "value_votes": (VALUE_VOTES, [task.value_votes for task in tasks]),
    }
    for name, (schema, files) in streams.items():
        batches = chain.from_iterable(map(read_batches, files))
        db.register(name, pa.RecordBatchReader.from_batches(schema, batches).__arrow_c_stream__())
    # DuckDB cannot tell the sizes, so each join is written with its smaller side on the right.
    db.execute("SET disabled_optimizers = 'join_order, build_side_probe_side'")
    db.create_function("agree_exactly", _agree_exactly)
    for step in _STEPS:
        db.execute(f"CREATE TABLE {step} AS {sql_file(f'peers/{step}')}")


def _agree_exactly(floor: str, ratio: str, one: str, other: str) -> bool:
    return Numbers(None, Decimal(floor), Decimal(ratio)).settle(one, other).agrees


def _batches(db: "DuckDBPyConnection", query: str) -> Iterator[pa.RecordBatch]:
    yield from db.sql(sql_file(f"peers/{query}")).to_arrow_reader(_ROWS_AT_ONCE)
