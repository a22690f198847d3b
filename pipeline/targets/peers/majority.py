"""Adds up the votes, and gives each group its targets. The SQL is in `sql/peers/`.

There may be millions of groups and paths, so they are added up a partition at a time. One path
alone may have millions of values, so DuckDB does the adding, and spills what does not fit.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from datetime import date
from decimal import Decimal
from itertools import chain

import polars as pl
import pyarrow as pa

from pipeline.query.database import Database
from pipeline.read.pairing.batch import LABELS
from pipeline.read.pairing.shards import Shard
from pipeline.rules.checks.numbers import Numbers
from pipeline.rules.files import unpack_rulebook
from pipeline.support.sql import load_tables, scratch_db, sql_file
from pipeline.support.storage import Location
from pipeline.support.workers import Workers
from pipeline.targets.peers.groups import (
    FleetGroups,
    PartitionWriter,
    ScratchPartition,
    ShardGroups,
    find_groups,
)
from pipeline.targets.peers.memory import GROUP_PATH, CurrentRun, TargetHolder, load_earlier_date
from pipeline.targets.peers.targets import (
    AGREED_PATHS,
    CountWaivedTask,
    GroupStatus,
    PeerTargets,
    count_waived,
)
from pipeline.targets.peers.votes import PATH_VOTES, VALUE_VOTES, ShardVotes, VoteTask, count_votes
from pipeline.targets.settings import MIN_PEERS, MIN_VOTERS, PeerSettings

PARTITION_BYTES = 16 << 20
"""The input per partition. DuckDB can spill a few paths' values, but not millions of paths."""
_MAX_PARTITIONS = 128
_VOTE_QUERIES = ("places", "ballots", "modes", "medians", "near_medians")
_KEY_TYPE = pa.list_(pa.string())
_GROUPS_SCHEMA = pa.schema(
    {
        **dict.fromkeys(("group_id", "devices", "stubs", "quorum"), pa.int32()),
        "group_key": _KEY_TYPE,
        "labels": LABELS,
    }
)
_BATCH_ROWS = 1 << 16

_DEVICES_OF_MASKED_GROUPS = "SELECT doc_id FROM earlier_drift WHERE list_contains(group_key, '***')"
_REGROUP = """UPDATE earlier_drift SET group_key = regrouped.group_key
    FROM regrouped WHERE regrouped.doc_id = earlier_drift.doc_id"""
_CREATE_GROUPS = """CREATE TABLE groups AS
SELECT *, quorum = devices + stubs AS needs_all FROM voting LEFT JOIN (
    SELECT group_key, max(last_agreed) AS last_vote FROM earlier_paths GROUP BY ALL
) USING (group_key)"""
_GROUP_STATUSES = f"""SELECT
    group_id,
    needs_all,
    devices + stubs < {MIN_PEERS} AND last_vote IS NULL,
    group_id IN (SELECT group_id FROM decided WHERE agreed = 'value')
FROM groups"""
_OUTVOTED = "SELECT outcomes.*, quorum FROM outcomes JOIN groups USING (group_id) WHERE is_outvoted"
_MARK_ACCEPTED = """UPDATE outcomes SET outcome = 'accepted', waiver = accepted.waiver
    FROM accepted WHERE (accepted.group_id, accepted.path) = (outcomes.group_id, outcomes.path)"""


def find_majorities(
    peers: PeerSettings,
    current: CurrentRun,
    shards: Sequence[Shard],
    rules: bytes,
    scratch: Location,
    workers: Workers,
    publish: Callable[[pa.Table], None],
) -> tuple[list[PeerTargets], date | None]:
    """Returns each shard's targets, and the earlier date whose targets could be held.

    `publish` is called with the rows of `peer_paths`.
    """
    with scratch_db(scratch) as db:
        # DuckDB cannot estimate the sizes, so each join is written with its smaller side last.
        db.execute("SET disabled_optimizers = 'join_order, build_side_probe_side'")
        db.execute(sql_file("peers/macros"))
        db.execute(f"CREATE MACRO tonight() AS DATE '{current.run_date}'")
        earlier = load_earlier_date(db, current)
        groups = _find_groups(db, shards, peers, rules, workers)
        shard_votes = _tally_votes(db, shards, groups, peers, rules, scratch, workers)
        overrides = [group.overrides for group in groups.by_key.values()]
        holder = TargetHolder(unpack_rulebook(rules), overrides, earlier.reshaped)
        _compare_with_earlier(db, holder)
        targets = _write_targets(db, groups, shard_votes, scratch / "agreed")

        # A held target gives way if the new value is waived. Finding that out takes a comparison.
        outvoted = pl.DataFrame(db.sql(_OUTVOTED).to_arrow_table())
        if len(outvoted) and holder.book.waivers.open_ended:
            tasks = [
                CountWaivedTask(shard, source, rules, current.run_date, outvoted[GROUP_PATH])
                for shard, source in zip(shards, targets, strict=True)
            ]
            waived = pl.concat(workers.map("counting what is waived", count_waived, tasks))
            load_tables(db, "accepted", [holder.find_accepted(outvoted, waived).to_arrow()])
            db.execute(_MARK_ACCEPTED)
            targets = _write_targets(db, groups, shard_votes, scratch / "accepted")

        for rows in _query_batches(db, "peer_paths"):
            publish(pa.table(rows))
    return targets, earlier.run_date


def _find_groups(
    db: Database, shards: Sequence[Shard], peers: PeerSettings, rules: bytes, workers: Workers
) -> FleetGroups:
    """Finds the groups. An earlier deviation whose group is masked gets its device's group."""
    devices = frozenset(doc_id for (doc_id,) in db.sql(_DEVICES_OF_MASKED_GROUPS).fetchall())
    groups = find_groups(shards, peers.by, rules, devices, workers)
    if found := groups.key_of_device:
        keys = pa.array(found.values(), _KEY_TYPE)
        load_tables(db, "regrouped", [pa.table({"doc_id": list(found), "group_key": keys})])
        db.execute(_REGROUP)
    return groups


def _tally_votes(
    db: Database,
    shards: Sequence[Shard],
    groups: FleetGroups,
    peers: PeerSettings,
    rules: bytes,
    scratch: Location,
    workers: Workers,
) -> list[ShardVotes]:
    """Fills the table `groups` with the groups that vote, and `voted` with their results."""
    partitions = min(
        sum(shard.file.size for shard in shards) // PARTITION_BYTES + 1, _MAX_PARTITIONS
    )
    tasks = [
        VoteTask(shard, of_shard, rules, partitions, scratch / f"votes-{shard.number}")
        for shard, of_shard in zip(shards, groups.of_shards, strict=True)
    ]
    shard_votes = workers.map("counting what peers have", count_votes, tasks)
    load_tables(db, "voting", [_voting_groups(groups, shard_votes, peers)])
    db.execute(_CREATE_GROUPS)
    load_tables(db, "groups_of_shards", _shard_group_tables(groups.of_shards))
    db.create_function("agree_exactly", _agree_exactly)
    for index in range(partitions):
        paths = [votes.path_votes.get(index) for votes in shard_votes]
        values = [votes.value_votes.get(index) for votes in shard_votes]
        db.register("path_votes", _read_partitions(PATH_VOTES, paths))
        db.register("value_votes", _read_partitions(VALUE_VOTES, values))
        for query in _VOTE_QUERIES:
            db.execute(f"CREATE OR REPLACE TABLE {query} AS {sql_file(f'peers/{query}')}")
        into = "INSERT INTO voted" if index else "CREATE TABLE voted AS"
        db.execute(f"{into} {sql_file('peers/voted')}")
    return shard_votes


def _compare_with_earlier(db: Database, holder: TargetHolder) -> None:
    """Fills the table `outcomes`, and makes the view `decided`."""
    for query in ("earlier_targets", "contested"):
        db.execute(f"CREATE TABLE {query} AS {sql_file(f'peers/{query}')}")
    # A second connection reads, because `db` writes meanwhile.
    with db.cursor() as reading:
        batches = reading.sql("FROM contested").to_arrow_reader(_BATCH_ROWS)
        frames = map(pl.DataFrame, chain([batches.schema.empty_table()], batches))
        load_tables(db, "outcomes", (holder.decide_outcomes(rows).to_arrow() for rows in frames))
    db.execute(f"CREATE VIEW decided AS {sql_file('peers/decided')}")


def _write_targets(
    db: Database, groups: FleetGroups, shard_votes: Sequence[ShardVotes], file: Location
) -> list[PeerTargets]:
    statuses = {number: GroupStatus(*row) for number, *row in db.sql(_GROUP_STATUSES).fetchall()}
    with PartitionWriter(file, AGREED_PATHS) as writer:
        for rows in _query_batches(db, "for_shards"):
            writer.write(pl.DataFrame(rows))
        agreed = writer.finish()
    targets = []
    for shard, (of_shard, votes) in enumerate(zip(groups.of_shards, shard_votes, strict=True)):
        numbers = (group.number for group in of_shard.by_key.values())
        own = {number: statuses[number] for number in numbers if number in statuses}
        targets.append(PeerTargets(of_shard, own, agreed.get(shard), frozenset(votes.out_of_range)))
    return targets


def _voting_groups(
    groups: FleetGroups, shard_votes: Sequence[ShardVotes], peers: PeerSettings
) -> pa.Table:
    voters, rows = Counter[int](), []
    for votes in shard_votes:
        voters.update(votes.voters)
    for key, group in groups.by_key.items():
        if (devices := voters[group.number]) >= MIN_VOTERS:
            share = peers.agreement if devices + group.stubs >= MIN_PEERS else 1
            labels = list(zip(peers.by, key, strict=True))
            row = group.number, devices, group.stubs, math.ceil(share * devices), key, labels
            rows.append(dict(zip(_GROUPS_SCHEMA.names, row, strict=True)))
    return pa.Table.from_pylist(rows, _GROUPS_SCHEMA)


def _shard_group_tables(shards: Sequence[ShardGroups]) -> Iterator[pa.Table]:
    schema = pa.schema({"shard": pa.int32(), "group_id": pa.int32()})
    yield schema.empty_table()
    for number, groups in enumerate(shards):
        ids = [group.number for group in groups.by_key.values()]
        yield pa.table([[number] * len(ids), ids], schema=schema)


def _read_partitions(schema: pa.Schema, partitions: Sequence[ScratchPartition | None]) -> object:
    batches = chain.from_iterable(partition.read() for partition in partitions if partition)
    return pa.RecordBatchReader.from_batches(schema, batches).__arrow_c_stream__()


def _agree_exactly(floor: str, ratio: str, one: str, other: str) -> bool:
    return Numbers(None, Decimal(floor), Decimal(ratio)).settle(one, other).agrees


def _query_batches(db: Database, query: str) -> Iterator[pa.RecordBatch]:
    yield from db.sql(sql_file(f"peers/{query}")).to_arrow_reader(_BATCH_ROWS)
