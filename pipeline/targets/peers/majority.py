"""Adds up the votes, and gives each group its targets. The SQL is in `sql/peers/`.

Groups and paths may be millions, so they are taken a share at a time. One path alone may have
millions of values, so a share is added up in DuckDB, which spills what does not fit.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from datetime import date
from decimal import Decimal
from itertools import chain
from typing import NamedTuple

import polars as pl
import pyarrow as pa

from pipeline.query.database import Database
from pipeline.read.pairing.batch import LABELS
from pipeline.read.pairing.shards import Shard
from pipeline.rules.book import rulebook_of
from pipeline.rules.checks.numbers import Numbers
from pipeline.support.sql import load, scratch_db, sql_file
from pipeline.support.storage import Location
from pipeline.support.workers import Workers
from pipeline.targets.peers.groups import AllGroups, Groups, Part, PartWriter, find_groups
from pipeline.targets.peers.memory import PLACE, Holding, Tonight, remember
from pipeline.targets.peers.targets import AGREED, PeerTargets, Terms, WaivedTask, count_waived
from pipeline.targets.peers.votes import PATH_VOTES, VALUE_VOTES, Turnout, VoteTask, count_votes
from pipeline.targets.settings import FEWEST_PEERS, FEWEST_VOTERS, Peers

SHARE_BYTES = 16 << 20
"""Of input. DuckDB can spill the values of a few paths, but not all that it keeps for millions."""
_MOST_SHARES = 128
_STEPS = ("places", "ballots", "modes", "medians", "near_medians")
_KEY = pa.list_(pa.string())
_GROUPS = pa.schema(
    {
        **dict.fromkeys(("group_id", "devices", "stubs", "most"), pa.int32()),
        "group_key": _KEY,
        "labels": LABELS,
    }
)
_ROWS_AT_ONCE = 1 << 16

_OF_SECRET_GROUPS = "SELECT doc_id FROM earlier_drift WHERE list_contains(group_key, '***')"
_REGROUP = """UPDATE earlier_drift SET group_key = regrouped.group_key
    FROM regrouped WHERE regrouped.doc_id = earlier_drift.doc_id"""
_WITH_LAST_VOTES = """CREATE TABLE groups AS
SELECT *, most = devices + stubs AS needs_all FROM voting LEFT JOIN (
    SELECT group_key, max(last_agreed) AS last_vote FROM earlier_paths GROUP BY ALL
) USING (group_key)"""
_TERMS = f"""SELECT
    group_id,
    needs_all,
    devices + stubs < {FEWEST_PEERS} AND last_vote IS NULL,
    group_id IN (SELECT group_id FROM decided WHERE agreed = 'value')
FROM groups"""
_OUTVOTED = "SELECT outcomes.*, most FROM outcomes JOIN groups USING (group_id) WHERE is_outvoted"
_GIVE_WAY = """UPDATE outcomes SET outcome = 'accepted', waiver = accepted.waiver
    FROM accepted WHERE (accepted.group_id, accepted.path) = (outcomes.group_id, outcomes.path)"""


class Majorities(NamedTuple):
    targets: list[PeerTargets]
    """One for each shard."""
    remembered: date | None
    """The earlier date that was read."""


def find_majorities(
    peers: Peers,
    tonight: Tonight,
    shards: Sequence[Shard],
    rules: bytes,
    scratch: Location,
    workers: Workers,
    publish: Callable[[pa.Table], None],
) -> Majorities:
    """`publish` is given the rows of `peer_paths`."""
    with scratch_db(scratch) as db:
        # DuckDB cannot tell the sizes, so each join is written with its smaller side on the right.
        db.execute("SET disabled_optimizers = 'join_order, build_side_probe_side'")
        db.execute(
            f"{sql_file('peers/macros')} CREATE MACRO tonight() AS DATE '{tonight.run_date}'"
        )
        memory = remember(db, tonight)
        groups = _find_groups(db, shards, peers, rules, workers)
        turnouts = _vote(db, shards, groups, peers, rules, scratch, workers)
        overrides = [group.overrides for group in groups.by_key.values()]
        holding = Holding(rulebook_of(rules), overrides, memory.reshaped)
        _set_against_the_earlier(db, holding)
        targets = _targets(db, groups, turnouts, scratch / "agreed")

        # Only a comparison with the held targets tells which devices are waived, and at what.
        outvoted = pl.DataFrame(db.sql(_OUTVOTED).to_arrow_table())
        if len(outvoted) and holding.book.waivers.with_no_end:
            tasks = [
                WaivedTask(shard, source, rules, tonight.run_date, outvoted[PLACE])
                for shard, source in zip(shards, targets, strict=True)
            ]
            waived = pl.concat(workers.map("counting what is waived", count_waived, tasks))
            load(db, "accepted", [holding.accepted(outvoted, waived).to_arrow()])
            db.execute(_GIVE_WAY)
            targets = _targets(db, groups, turnouts, scratch / "accepted")

        for rows in _batches(db, "peer_paths"):
            publish(pa.table(rows))
    return Majorities(targets, memory.run_date)


def _find_groups(
    db: Database, shards: Sequence[Shard], peers: Peers, rules: bytes, workers: Workers
) -> AllGroups:
    """Where the report has masked a deviation's group, it is of the group that its device is in."""
    devices = frozenset(doc_id for (doc_id,) in db.sql(_OF_SECRET_GROUPS).fetchall())
    groups = find_groups(shards, peers.by, rules, devices, workers)
    if found := groups.key_of_device:
        keys = pa.array(found.values(), _KEY)
        load(db, "regrouped", [pa.table({"doc_id": list(found), "group_key": keys})])
        db.execute(_REGROUP)
    return groups


def _vote(
    db: Database,
    shards: Sequence[Shard],
    groups: AllGroups,
    peers: Peers,
    rules: bytes,
    scratch: Location,
    workers: Workers,
) -> list[Turnout]:
    """Fills the tables `groups`, with those that have a vote, and `voted`."""
    shares = min(sum(shard.file.size for shard in shards) // SHARE_BYTES + 1, _MOST_SHARES)
    tasks = [
        VoteTask(shard, of_shard, rules, shares, scratch / f"votes-{shard.number}")
        for shard, of_shard in zip(shards, groups.of_shards, strict=True)
    ]
    turnouts = workers.map("counting what peers have", count_votes, tasks)
    load(db, "voting", [_voting(groups, turnouts, peers)])
    db.execute(_WITH_LAST_VOTES)
    load(db, "groups_of_shards", _groups_of(groups.of_shards))
    db.create_function("agree_exactly", _agree_exactly)
    for share in range(shares):
        db.register("path_votes", _stream(PATH_VOTES, [t.path_votes.get(share) for t in turnouts]))
        db.register(
            "value_votes", _stream(VALUE_VOTES, [t.value_votes.get(share) for t in turnouts])
        )
        for step in _STEPS:
            db.execute(f"CREATE OR REPLACE TABLE {step} AS {sql_file(f'peers/{step}')}")
        into = "INSERT INTO voted" if share else "CREATE TABLE voted AS"
        db.execute(f"{into} {sql_file('peers/voted')}")
    return turnouts


def _set_against_the_earlier(db: Database, holding: Holding) -> None:
    """Fills the table `outcomes`, and makes the view `decided`."""
    for step in ("earlier_targets", "contested"):
        db.execute(f"CREATE TABLE {step} AS {sql_file(f'peers/{step}')}")
    # A connection of its own, as the other writes while this one reads.
    with db.cursor() as reading:
        batches = reading.sql("FROM contested").to_arrow_reader(_ROWS_AT_ONCE)
        frames = map(pl.DataFrame, chain([batches.schema.empty_table()], batches))
        load(db, "outcomes", (holding.outcomes(rows).to_arrow() for rows in frames))
    db.execute(f"CREATE VIEW decided AS {sql_file('peers/decided')}")


def _targets(
    db: Database, groups: AllGroups, turnouts: Sequence[Turnout], file: Location
) -> list[PeerTargets]:
    terms = {number: Terms(*found) for number, *found in db.sql(_TERMS).fetchall()}
    with PartWriter(file, AGREED) as writer:
        for rows in _batches(db, "for_shards"):
            writer.write(pl.DataFrame(rows))
        agreed = writer.finish()
    return [
        PeerTargets(
            of_shard,
            {
                one.number: terms[one.number]
                for one in of_shard.by_key.values()
                if one.number in terms
            },
            agreed.get(number),
            frozenset(turnout.out_of_range),
        )
        for number, (of_shard, turnout) in enumerate(zip(groups.of_shards, turnouts, strict=True))
    ]


def _voting(groups: AllGroups, turnouts: Sequence[Turnout], peers: Peers) -> pa.Table:
    voters, rows = Counter[int](), []
    for turnout in turnouts:
        voters.update(turnout.voters)
    for key, group in groups.by_key.items():
        if (devices := voters[group.number]) >= FEWEST_VOTERS:
            share = peers.agreement if devices + group.stubs >= FEWEST_PEERS else 1
            labels = list(zip(peers.by, key, strict=True))
            row = group.number, devices, group.stubs, math.ceil(share * devices), key, labels
            rows.append(dict(zip(_GROUPS.names, row, strict=True)))
    return pa.Table.from_pylist(rows, _GROUPS)


def _groups_of(shards: Sequence[Groups]) -> Iterator[pa.Table]:
    schema = pa.schema({"shard": pa.int32(), "group_id": pa.int32()})
    yield schema.empty_table()
    for number, groups in enumerate(shards):
        ids = [group.number for group in groups.by_key.values()]
        yield pa.table([[number] * len(ids), ids], schema=schema)


def _stream(schema: pa.Schema, parts: Sequence[Part | None]) -> object:
    batches = chain.from_iterable(part.read() for part in parts if part)
    return pa.RecordBatchReader.from_batches(schema, batches).__arrow_c_stream__()


def _agree_exactly(floor: str, ratio: str, one: str, other: str) -> bool:
    return Numbers(None, Decimal(floor), Decimal(ratio)).settle(one, other).agrees


def _batches(db: Database, query: str) -> Iterator[pa.RecordBatch]:
    yield from db.sql(sql_file(f"peers/{query}")).to_arrow_reader(_ROWS_AT_ONCE)
