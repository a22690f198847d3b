"""Gives each new deviation its problem, in the four steps of `docs/problems.md`.

Each step is a pass or two over the partitions of the devices. What it finds out about the whole
fleet is a small table, which the next pass joins.
"""

import hashlib
from collections.abc import Iterator
from datetime import date
from typing import NamedTuple

import polars as pl

from pipeline.base.vocabulary import MASK
from pipeline.history.devices import days_since
from pipeline.history.frames import first_that_holds, word
from pipeline.history.join import KEY
from pipeline.history.partitions import Partitions
from pipeline.history.tables import DAYS_TO_RETURN, MILD

_MANY = 10
"""So many devices do not share a value, or a set of paths, by chance."""
_CAUSES = ("target", "peers", "device", "rules", "waiver")

_SIZE, _IS_MOVE, _IS_ROLLOUT = pl.col("size"), pl.col("is_move"), pl.col("is_rollout")
_ONE = pl.lit(1, pl.Int64).alias("count")
_COUNT = pl.col("count").sum()
_RANGE = pl.col("mildest").min(), pl.col("worst").max()
_OWNER = ["device", "is_move"]


class Clusters(NamedTuple):
    placed: Iterator[pl.DataFrame]
    """For each partition: rows of its changes, as `row`, `problem_id` and `is_gain`."""
    new_problems: pl.DataFrame
    """Each `problem_id` with its `cause`."""


def is_most(part: pl.Expr, whole: pl.Expr) -> pl.Expr:
    return 5 * part >= 4 * whole


def _hash(text: pl.Expr) -> pl.Expr:
    return pl.when(text.is_not_null()).then(text.hash())


def _topic(is_move: pl.Expr) -> pl.Expr:
    """With `_value`, what alike deviations share. A move goes by its path and its new target."""
    return pl.col("path").hash(1) ^ pl.when(~is_move).then("status").hash(2)


def _value(is_move: pl.Expr) -> pl.Expr:
    """Secrets are not known to be equal, and mild readings are so by chance."""
    tells = (pl.col("observed_value") != MASK) & (_SIZE >= MILD).fill_null(True)
    return _hash(pl.when(is_move).then("target_value").when(tells).then("observed_value"))


def cluster(
    changes: Partitions,
    former: Partitions,
    ids: Partitions,
    problems: pl.DataFrame,
    run_date: date,
    *,
    has_peers: bool,
) -> Clusters:
    """`problems` are those of the date before, and `former` the deviations that left them."""
    live = problems.filter(days_since("closed", run_date).fill_null(0) <= DAYS_TO_RETURN).select(
        "problem_id",
        "opened",
        is_open=pl.col("closed").is_null(),
        is_rollout=pl.col("cause").eq_missing("target"),
        is_spreading=days_since("last_gain", run_date) <= DAYS_TO_RETURN,
    )
    known, unsettled = changes.like(), changes.like()
    for number, (rows, left) in enumerate(zip(changes.columns(*_CHANGES), former, strict=True)):
        known.add(number, members := _members(rows, left, live))
        unsettled.add(number, _unsettled(rows, members, live, has_peers=has_peers))
    returned, loose = unsettled.like(), unsettled.like()
    for number, (rows, devices) in enumerate(
        zip(_return(unsettled, known, live, run_date), ids.columns("doc_id"), strict=True)
    ):
        # A device that comes back is no gain to its problem, unless with a reading: noise goes on
        # spreading though it has been on every device.
        back = rows.filter("stays").select("row", problem_id="home", is_gain=_SIZE.is_not_null())
        returned.add(number, back)
        loose.add(number, _loose(rows.filter(~pl.col("stays")), devices["doc_id"]))
    if not len(loose):
        return Clusters(iter(returned), problems.select("problem_id", "cause").clear())

    grouped, groups = _group(loose, known, live)
    del known, unsettled, loose
    assigned = _join(_bundle(grouped, groups))
    opened = _new_problems(assigned, ids, run_date)
    gains = (
        rows.join(opened.select("bundle", new_id="problem_id"), "bundle", "left").select(
            "row", problem_id=pl.coalesce("problem_id", "new_id"), is_gain=True
        )
        for rows in assigned.columns("row", "bundle", "problem_id")
    )
    placed = map(pl.concat, zip(gains, returned, strict=True))
    return Clusters(placed, opened.select("problem_id", "cause"))


def _members(changes: pl.DataFrame, former: pl.DataFrame, live: pl.DataFrame) -> pl.DataFrame:
    """Returns the deviations that live problems held before tonight, or until they `left_on`."""
    before = {
        name: f"previous_{name}" for name in ("status", "size", "target_value", "observed_value")
    }
    held = changes.select(*KEY, "problem_id", **before).drop_nulls("problem_id")
    members = pl.concat([held, former], how="diagonal")
    return members.join(live["problem_id", "is_rollout", "is_spreading"], "problem_id").select(
        *KEY,
        "problem_id",
        "status",
        "size",
        "left_on",
        "is_rollout",
        "is_spreading",
        observed=_hash(pl.col("observed_value")),
        topic=_topic(_IS_ROLLOUT),
        value=_value(_IS_ROLLOUT),
    )


_CHANGES = (
    *(*KEY, "deviates", "change", "cause", "problem_id", "has_target_moved", "target_type"),
    *("status", "size", "target_value", "observed_value"),
    *("previous_status", "previous_size", "previous_target_value", "previous_observed_value"),
)


def _unsettled(
    changes: pl.DataFrame, members: pl.DataFrame, live: pl.DataFrame, *, has_peers: bool
) -> pl.DataFrame:
    """Returns the deviations that are new, or so changed that they may belong elsewhere.

    The `home` of each is the problem that it is in, or that it left last.
    """
    observed, has_moved = pl.col("observed_value"), pl.col("has_target_moved")
    has_changed = (pl.col("change") == "persisting") & observed.ne_missing(MASK)
    has_changed &= observed.ne_missing(pl.col("previous_observed_value"))
    has_grown = MILD * pl.col("previous_size") < _SIZE
    is_unsettled = pl.col("problem_id").is_null() | (
        pl.when("is_rollout")
        .then(has_moved | (pl.col("has_changed") & _SIZE.is_null()))
        .otherwise(has_grown | (pl.col("status") != pl.col("previous_status")))
    )
    # A majority that moves was not meant by anyone, so it starts no rollout.
    has_new_target = pl.col("cause").eq_missing("target")
    is_move = (has_new_target | (has_moved & _IS_ROLLOUT)).fill_null(False) & (not has_peers)
    rollouts = live.filter("is_rollout")["problem_id"].implode()
    rows = (
        changes.with_row_index("row")
        .with_columns(has_changed=has_changed, is_rollout=pl.col("problem_id").is_in(rollouts))
        .filter("deviates", pl.col("change").is_not_null(), is_unsettled)
        .with_columns(is_move=is_move)
        .select(
            *("row", *KEY, "problem_id", "status", "previous_status", "size"),
            *("has_changed", "is_move"),
            cause=pl.when("is_move")
            .then(word("target"))
            .when("has_changed")
            .then(word("device"))
            .when(has_new_target)
            .then(word("peers"))
            .otherwise("cause"),
            is_number=pl.when("is_move")
            .then(pl.col("target_type") == "number")
            .otherwise(_SIZE.is_not_null()),
            observed=_hash(observed),
            topic=_topic(_IS_MOVE),
            value=_value(_IS_MOVE),
        )
    )
    # A fault never comes back to a rollout, nor a moved target to a fault.
    last_homes = (
        members.drop_nulls("left_on")
        .sort("left_on", "problem_id")
        .select(
            *KEY,
            "left_on",
            is_move="is_rollout",
            last_home="problem_id",
            last_status="status",
            last_observed="observed",
        )
        .unique([*KEY, "is_move"], keep="last")
    )
    rows = rows.join(last_homes, [*KEY, "is_move"], "left")
    return rows.with_columns(
        home=pl.coalesce("problem_id", "last_home"),
        last_status=pl.coalesce("previous_status", "last_status"),
    ).drop("problem_id", "last_home", "previous_status")


def _return(
    unsettled: Partitions, members: Partitions, live: pl.DataFrame, run_date: date
) -> Iterator[pl.DataFrame]:
    """Step 1. Yields the rows, each with whether it `stays`. One that stands out loses its `home`.

    Beside an open problem, another status stands out, and so does a reading of over three times
    the worst there, unless all its devices have changed so. Another value does if ten come back
    with it, or it comes after over 7 days.
    """
    at_home = ["home", "path"]
    homes = live.select("opened", "is_open", "is_rollout", home="problem_id")
    housed = unsettled.like(
        rows.join(homes, "home", "left").drop_nulls("home") for rows in unsettled
    )
    homeless = (
        rows.filter(pl.col("home").is_null()).with_columns(
            stays=False, moved_from=pl.lit(None, pl.Date)
        )
        for rows in unsettled
    )
    wanted = housed.totals(housed.columns(*at_home), at_home)
    if wanted.is_empty():
        yield from homeless
        return

    def neighbours() -> Iterator[pl.DataFrame]:
        for rows in members.columns("problem_id", "path", "size", "observed", "is_rollout"):
            rows = rows.rename({"problem_id": "home"}).join(wanted, at_home, "semi")
            yield rows.with_columns(_ONE, mildest="size", worst="size")

    ranges = housed.totals(neighbours(), at_home, *_RANGE, _COUNT).rename({"count": "devices"})
    # A device lags behind a rollout only while it has a value that some device had before it.
    lagging = (rows.filter("is_rollout") for rows in neighbours())
    changed = housed.totals(
        (rows.filter("has_changed", "is_rollout", ~_IS_MOVE) for rows in housed), ["observed"]
    )
    old_values = housed.totals(
        (rows.join(changed, "observed", "semi") for rows in lagging), ["observed", *at_home]
    ).with_columns(is_old_value=True)

    is_far = (MILD * pl.col("worst") < _SIZE).fill_null(False)
    is_far |= pl.col("status") != pl.col("last_status")
    housed = housed.like(
        rows.join(ranges, at_home, "left").with_columns(_ONE, is_far=is_far)
        for rows in housed.drain()
    )
    far = housed.totals((rows.filter("is_far") for rows in housed), at_home, _COUNT)
    common = housed.totals(
        housed.columns("observed", "path", "count"),
        ["observed", "path"],
        _COUNT,
        then=lambda totals: totals.filter(pl.col("count") >= _MANY),
    )
    is_other_value = _SIZE.is_null() & pl.col("observed").ne_missing(pl.col("last_observed"))
    stands_out = pl.col("is_open") & (
        pl.when("is_rollout")
        .then(pl.col("is_old_value").is_null())
        .when("is_far")
        .then(pl.col("far") < pl.col("devices"))
        .when(is_other_value)
        .then((days_since("left_on", run_date) > DAYS_TO_RETURN) | pl.col("sharing").is_not_null())
    )
    must_leave = _IS_MOVE | stands_out.fill_null(False)
    # One that comes back quite changed goes home only if nothing is more like it.
    is_as_before = (
        pl.when("is_far")
        .then(pl.col("is_open").fill_null(True))
        .otherwise((pl.col("mildest") / MILD <= _SIZE).fill_null(True))
    )
    for rows, others in zip(housed, homeless, strict=True):
        rows = (
            rows.join(old_values, ["observed", *at_home], "left")
            .join(far.rename({"count": "far"}), at_home, "left")
            .join(
                common.rename({"count": "sharing"}), ["observed", "path"], "left", nulls_equal=True
            )
            .with_columns(
                stays=~must_leave & is_as_before,
                home=pl.when(~must_leave).then("home"),
                moved_from=pl.when("is_move").then("opened"),
            )
        )
        yield pl.concat([rows[others.columns], others])


def _loose(rows: pl.DataFrame, ids: pl.Series) -> pl.DataFrame:
    """Adds the `draw` that settles ties. Ids follow from it, so no release may change it."""
    texts = (rows["path"].cast(pl.String) + "\0" + ids[rows["device"]]).cast(pl.Binary)
    digests = [hashlib.md5(text, usedforsecurity=False).digest() for text in texts.to_list()]
    size = pl.when(~_IS_MOVE).then("size")
    return rows.select(
        *("row", *KEY, "status", "cause", "home", "moved_from"),
        *("is_move", "is_number", "topic", "value"),
        size=size,
        scale=size.log(MILD).floor().cast(pl.Int32),
        draw=pl.Series(digests, dtype=pl.Binary).bin.head(8).bin.reinterpret(dtype=pl.UInt64),
    )


def _traits(members: Partitions, live: pl.DataFrame, topics: pl.Series) -> pl.DataFrame:
    """Returns what each live problem takes in at a topic: one `value`, or with null any other whose
    size is in range.

    It takes in new devices for 7 days after its last, and a rollout its own value for all its life.
    """

    def holders() -> Iterator[pl.DataFrame]:
        columns = "problem_id", "topic", "value", "size", "is_rollout", "is_spreading"
        for rows in members.columns(*columns):
            size = pl.when(~_IS_ROLLOUT).then("size")
            rows = rows.filter(_IS_ROLLOUT | pl.col("is_spreading"))
            rows = rows.filter(pl.col("topic").is_in(topics.implode()))
            yield rows.with_columns(_ONE, mildest=size, worst=size)

    at_topic = ["problem_id", "topic"]
    ranges = members.totals(holders(), at_topic, _COUNT, *_RANGE).join(live, "problem_id")
    of_topics = ranges.select(*at_topic, "opened", "is_rollout", at_topic="count")
    is_typical = (4 * pl.col("count") >= pl.col("at_topic")) | (
        (pl.col("count") >= _MANY) & pl.col("worst").is_null() & ~_IS_ROLLOUT
    )
    values = members.totals(
        (rows.drop_nulls("value") for rows in holders()),
        ["value", *at_topic],
        _COUNT,
        pl.col("worst").max(),
        then=lambda totals: totals.join(of_topics, at_topic).filter(is_typical),
    )
    with_one_value = values.filter(is_most(pl.col("count"), pl.col("at_topic")))
    ranges = ranges.filter("is_spreading").join(
        with_one_value.select(*at_topic, has_one_value=True), at_topic, "left"
    )
    ranges = ranges.filter(pl.col("worst").is_not_null() | pl.col("has_one_value").is_null())
    traits = pl.concat([values.drop("worst"), ranges], how="diagonal")
    return traits.select(*at_topic, "opened", "value", "count", low="mildest", high="worst")


def _group(
    loose: Partitions, members: Partitions, live: pl.DataFrame
) -> tuple[Partitions, pl.DataFrame]:
    """Step 2. Returns the rows with their `group`, and the groups, of which the wider is the later.

    A group has the problem that it is `like`, if any.
    """
    sizes = (
        rows.with_columns(mildest="size", worst="size")
        for rows in loose.columns("topic", "scale", "size")
    )
    scales = loose.totals(sizes, ["topic", "scale"], *_RANGE).sort("scale")
    # In the order of their sizes, readings start a new band where one is three times the last.
    starts_a_band = pl.col("mildest") > MILD * pl.col("worst").shift().fill_null(0)
    band = starts_a_band.cum_sum().over("topic").fill_null(0)
    bands = scales.select("topic", "scale", band=band).drop_nulls("scale")

    def banded(*columns: str) -> Iterator[pl.DataFrame]:
        for rows in loose.columns(*columns):
            rows = rows.join(bands, ["topic", "scale"], "left")
            yield rows.with_columns(_ONE, pl.col("band").fill_null(0))

    # A value has a group of its own if a problem is known by it, or ten share it. As readings and
    # setpoints often meet by chance, most of them must.
    traits, in_band = _traits(members, live, scales["topic"].unique()), ["topic", "band"]
    widths = loose.totals(banded("topic", "scale"), in_band, _COUNT).rename({"count": "width"})
    shared = loose.totals(
        banded("topic", "scale", "value", "is_number"),
        ["value", *in_band],
        _COUNT,
        pl.col("is_number").any(),
        then=lambda totals: totals.filter(pl.col("count") >= _MANY),
    ).join(widths, in_band)
    shared = shared.filter(~pl.col("is_number") | is_most(pl.col("count"), pl.col("width")))
    known = traits.select("topic", band=pl.lit(0, bands["band"].dtype), value="value")
    shared = pl.concat([shared[known.columns], known]).unique().with_columns(shared="value")

    kind = pl.col("topic") ^ pl.col("band").hash(3) ^ pl.col("shared").hash(4)
    kinds = loose.like(
        rows.join(shared, [*in_band, "value"], "left")
        .with_columns(kind=kind, mildest="size", worst="size")
        .drop("value", "band", "scale", "size", "is_number")
        for rows in banded()
    )
    groups = kinds.totals(
        kinds,
        ["kind"],
        *(_COUNT, *_RANGE, pl.col("topic", "shared").first()),
        *(pl.col("draw").min(), pl.col("moved_from").max()),
    ).rename({"count": "devices"})

    # Devices go on from a rollout only to a later one: a target that moves again is another.
    is_later = pl.col("opened") > pl.col("moved_from")
    is_in_range = (pl.col("mildest") <= MILD * pl.col("high")) & (
        MILD * pl.col("worst") >= pl.col("low")
    )
    likes = (
        groups.join(traits.rename({"value": "shared"}), ["topic", "shared"], nulls_equal=True)
        .filter(is_later.fill_null(True), is_in_range.fill_null(True))
        .sort(-pl.col("count"), "opened", "problem_id")
        .unique("kind", keep="first")
    )
    is_mild = (pl.col("mildest") < MILD).fill_null(False)
    groups = (
        groups.join(likes.select("kind", like="problem_id"), "kind", "left")
        .sort("devices", "draw")
        .with_row_index("group")
        .with_columns(is_mild=is_mild, is_known_noise=is_mild & pl.col("like").is_not_null())
    )
    columns = "row", *KEY, "status", "cause", "home", "is_move", "draw", "kind"
    numbered = (rows.join(groups["kind", "group"], "kind") for rows in kinds.columns(*columns))
    return kinds.like(rows.drop("kind") for rows in numbered), groups


def _leaders(grouped: Partitions, groups: pl.DataFrame) -> pl.Series:
    """Returns for each group the widest with which it shares most devices, by any chain of groups.

    Comparing all groups would be quadratic. So each device names, for each of its groups, its
    widest one that is at most a quarter wider. A group is compared with those that a fifth name.
    """
    width = groups["devices"]
    last_in_reach = width.search_sorted(width + width // 4, "right") - 1
    takes_part = (width > 1) & ~groups["is_known_noise"]
    owner = (2 * pl.col("device").cast(pl.UInt64) + _IS_MOVE) * len(groups)

    def memberships() -> Iterator[pl.DataFrame]:
        """A `number` stands for a device and a group, so that a device's groups lie in order."""
        for rows in grouped.columns(*_OWNER, "group"):
            rows = rows.filter(takes_part[rows["group"]])
            yield rows.select("group", owner=owner, number=owner + pl.col("group")).sort("number")

    def named(rows: pl.DataFrame) -> pl.DataFrame:
        reach = rows["owner"] + last_in_reach[rows["group"]]
        leader = rows["group"][rows["number"].search_sorted(reach, "right") - 1]
        return rows.with_columns(_ONE, leader=leader).filter(pl.col("leader") != pl.col("group"))

    pair = ["group", "leader"]
    nominees = grouped.totals(
        map(named, memberships()),
        pair,
        _COUNT,
        then=lambda totals: totals.filter(5 * totals["count"] >= width[totals["group"]]),
    )[pair]
    leader = groups["group"].clone()
    if len(nominees):
        in_both = (
            rows.join(nominees, "group")
            .filter((pl.col("owner") + pl.col("leader")).is_in(rows["number"].implode()))
            .with_columns(_ONE)
            for rows in memberships()
        )
        pairs = grouped.totals(in_both, pair, _COUNT)
        in_either = width[pairs["group"]] + width[pairs["leader"]] - pairs["count"]
        pairs = pairs.filter(is_most(pl.col("count"), pl.lit(in_either)))
        pairs = pairs.group_by("group").agg(pl.col("leader").max())
        leader.scatter(pairs["group"], pairs["leader"])
    while not leader.equals(further := leader[leader]):
        leader = further
    return leader


def _bundle(grouped: Partitions, groups: pl.DataFrame) -> Partitions:
    """Step 3. Returns the rows with their `bundle`, and the problem that their group is `like`.

    A device's deviations in small bundles all go to the largest of those, or one replaced disk
    would be split by what it shares with other disks.
    """
    widest, is_mild = pl.col("devices").max().over("bundle"), pl.col("is_mild").all().over("bundle")
    order = pl.struct(~is_mild, pl.col("devices").sum().over("bundle"), "bundle")
    groups = groups.with_columns(bundle=_leaders(grouped, groups)).select(
        "bundle",
        "like",
        is_mild=is_mild,
        is_small=(widest < _MANY) & ~pl.col("is_known_noise"),
        counts=(widest == 1) | ~is_mild,
        weight=order.rank("dense"),
    )

    def with_largest(rows: pl.DataFrame) -> pl.DataFrame:
        rows = rows.hstack(groups[rows["group"]])
        by_device = rows.filter("is_small", "counts").group_by(_OWNER)
        largest = by_device.agg(small_ones=pl.len(), largest=pl.col("bundle").max_by("weight"))
        return rows.join(largest, _OWNER, "left")

    # Mild readings may be noise. They go along only if each device has two more that count.
    has_too_few = pl.col("small_ones").fill_null(0) < 2 + pl.col("counts")
    left_alone = groups["bundle"].clear()
    if (groups["is_small"] & groups["is_mild"]).any():
        mild = (with_largest(rows).filter("is_small", "is_mild", has_too_few) for rows in grouped)
        left_alone = grouped.totals(mild, ["bundle"])["bundle"]
    moves = pl.col("is_small") & ~pl.col("bundle").is_in(left_alone.implode())
    return grouped.like(
        with_largest(rows).select(
            *("row", *KEY, "status", "cause", "home", "like", "draw"),
            bundle=pl.when(moves).then("largest").otherwise("bundle"),
        )
        for rows in grouped.drain()
    )


def _join(bundled: Partitions) -> Partitions:
    """Step 4. Returns the rows with the earlier problem that they join, if any.

    A bundle joins earlier problems if over half of it is like them. The rest goes with the most.
    """
    likes = (rows.with_columns(_ONE) for rows in bundled.columns("bundle", "like"))
    votes = (
        bundled.totals(likes, ["bundle", "like"], _COUNT)
        .with_columns(size=_COUNT.over("bundle"))
        .drop_nulls("like")
        .filter(2 * _COUNT.over("bundle") > _SIZE)
        .sort(-pl.col("count"), "like")
        .unique("bundle", keep="first")
        .select("bundle", commonest="like")
    )
    joined = pl.when(pl.col("commonest").is_null()).then("home")
    problem_id = joined.otherwise(pl.coalesce("like", "commonest"))
    return bundled.like(
        rows.join(votes, "bundle", "left")
        .with_columns(problem_id=problem_id)
        .drop("home", "like", "commonest")
        for rows in bundled.drain()
    )


def _new_problems(assigned: Partitions, ids: Partitions, run_date: date) -> pl.DataFrame:
    """Returns each `bundle` that opens a problem. Its id is the date and a hash of one deviation.

    Of the path only the first key goes in, as a later one may be named after a secret.
    """
    opening = (
        rows.with_columns(devices["doc_id"][rows["device"]])
        .filter(pl.col("problem_id").is_null())
        .with_columns(_ONE, *((pl.col("cause") == cause).alias(cause) for cause in _CAUSES))
        for rows, devices in zip(assigned, ids.columns("doc_id"), strict=True)
    )
    drawn = pl.col("doc_id", "path", "status").min_by("draw"), pl.col("draw").min()
    bundles = assigned.totals(opening, ["bundle"], _COUNT, pl.col(_CAUSES).sum(), *drawn)
    first_key = pl.col("path").cast(pl.String).str.extract("^/([^/]*)").fill_null("")
    texts = bundles.select(pl.concat_str("doc_id", first_key, "status").cast(pl.Binary)).to_series()
    hashes = [hashlib.md5(text, usedforsecurity=False).hexdigest()[:4] for text in texts]
    name = pl.col("name")
    twin = name.cum_count().over("name")
    return (
        bundles.with_columns(name=f"P{run_date:%y%m%d}-" + pl.Series(hashes, dtype=pl.String))
        .sort("doc_id", "path")
        .select(
            "bundle",
            problem_id=pl.when(twin == 1)
            .then(name)
            .otherwise(pl.format("{}-{}", name, twin))
            .cast(pl.Categorical),
            cause=first_that_holds(
                [(is_most(pl.col(cause), pl.col("count")), cause) for cause in _CAUSES]
            ),
        )
    )
