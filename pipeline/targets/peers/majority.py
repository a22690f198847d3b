"""Adds up the votes, and decides what each group agrees on. The SQL is in `sql/peers/`.

Groups and paths may be millions, so they are taken a share at a time. One path alone may have
millions of values, so a share is added up in DuckDB, which spills what does not fit.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from decimal import Decimal
from itertools import chain
from typing import TYPE_CHECKING

import polars as pl
import pyarrow as pa

from pipeline.base.scratch_db import load, scratch_db
from pipeline.base.sql_text import sql_file
from pipeline.base.storage import Location
from pipeline.read.pairing.batch import LABELS
from pipeline.read.pairing.shard import Shard
from pipeline.rules.checks.numbers import Numbers
from pipeline.targets.peers.groups import Groups, Key, find_groups
from pipeline.targets.peers.parts import Part, PartWriter
from pipeline.targets.peers.targets import AGREED, PeerTargets
from pipeline.targets.peers.votes import PATH_VOTES, VALUE_VOTES, Turnout, VoteTask, count_votes
from pipeline.targets.settings import FEWEST_PEERS, Peers
from pipeline.workers.pools import Workers

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

SHARE_BYTES = 16 << 20
"""Of input. DuckDB can spill the values of a few paths, but not all that it keeps for millions."""
_MOST_SHARES = 128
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
    shares = min(sum(shard.file.size for shard in shards) // SHARE_BYTES + 1, _MOST_SHARES)
    tasks = [
        VoteTask(shard, groups, rules, shares, scratch / f"votes-{shard.number}")
        for shard, groups in zip(shards, of_shards, strict=True)
    ]
    turnouts = workers.map("counting what peers have", count_votes, tasks)
    voters = Counter[int]()
    for turnout in turnouts:
        voters.update(turnout.voters)
    most = {
        number: math.ceil(peers.agreement * devices)
        for number, devices in voters.items()
        if devices >= FEWEST_PEERS
    }

    with scratch_db(scratch) as db, PartWriter(scratch / "agreed", AGREED) as writer:
        # DuckDB cannot tell the sizes, so each join is written with its smaller side on the right.
        db.execute("SET disabled_optimizers = 'join_order, build_side_probe_side'")
        db.create_function("agree_exactly", _agree_exactly)
        load(db, "groups", [_large_groups(peers, keys, voters, most)])
        load(db, "groups_of_shards", _groups_of(of_shards))
        for share in range(shares):
            _decide(db, turnouts, share)
            for rows in _batches(db, "peer_paths"):
                publish(pa.table(rows))
            for rows in _batches(db, "for_shards"):
                writer.write(pl.DataFrame(rows))
        agreed = writer.finish()
    return [
        PeerTargets(
            groups,
            {n: most[n] == voters[n] for n, _, _ in groups.by_key.values() if n in most},
            agreed.get(number),
            frozenset(turnout.out_of_range),
        )
        for number, (groups, turnout) in enumerate(zip(of_shards, turnouts, strict=True))
    ]


def _large_groups(
    peers: Peers, keys: Sequence[Key], voters: Counter[int], most: Mapping[int, int]
) -> pa.Table:
    labels = [list(zip(peers.by, keys[number], strict=True)) for number in most]
    columns = [list(most), labels, [voters[number] for number in most], list(most.values())]
    return pa.table(columns, schema=_GROUPS)


def _groups_of(shards: Sequence[Groups]) -> Iterator[pa.Table]:
    schema = pa.schema({"shard": pa.int32(), "group_id": pa.int32()})
    yield schema.empty_table()
    for number, groups in enumerate(shards):
        ids = [group.number for group in groups.by_key.values()]
        yield pa.table([[number] * len(ids), ids], schema=schema)


def _decide(db: "DuckDBPyConnection", turnouts: Sequence[Turnout], share: int) -> None:
    """Fills the table `decided` with one share of the groups' paths."""
    db.register("path_votes", _stream(PATH_VOTES, [t.path_votes.get(share) for t in turnouts]))
    db.register("value_votes", _stream(VALUE_VOTES, [t.value_votes.get(share) for t in turnouts]))
    for step in _STEPS:
        db.execute(f"CREATE OR REPLACE TABLE {step} AS {sql_file(f'peers/{step}')}")


def _stream(schema: pa.Schema, parts: Sequence[Part | None]) -> object:
    batches = chain.from_iterable(part.read() for part in parts if part)
    return pa.RecordBatchReader.from_batches(schema, batches).__arrow_c_stream__()


def _agree_exactly(floor: str, ratio: str, one: str, other: str) -> bool:
    return Numbers(None, Decimal(floor), Decimal(ratio)).settle(one, other).agrees


def _batches(db: "DuckDBPyConnection", query: str) -> Iterator[pa.RecordBatch]:
    yield from db.sql(sql_file(f"peers/{query}")).to_arrow_reader(_ROWS_AT_ONCE)
