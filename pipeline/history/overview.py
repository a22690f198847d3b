"""What an owner reads first of a date: its counts, and its problems with label, rank and title.

The step stores this for the whole fleet. Under `--where`, a reader works it out for some devices.

Finds the label that best explains which devices have a problem.
"""

import math
from collections import Counter
from datetime import date

import polars as pl

from pipeline.history.changes import IS_A_NUMERIC_SETTING
from pipeline.history.devices import IS_COMPARED, presences
from pipeline.history.frames import (
    Scratch,
    Totals,
    conformed,
    file_rows,
    first_that_holds,
    state_frames,
)
from pipeline.history.kinds import is_most
from pipeline.history.leaves import PART
from pipeline.history.problems import IS_OPEN
from pipeline.history.standing import Standing
from pipeline.history.state_folders import State
from pipeline.history.tables import DEVICES, DRIFT, FOLLOWERS, LIFECYCLES, MANY, MILD, PROBLEMS
from pipeline.history.titles import WORST, titles_of
from pipeline.report.tables import SEVERITIES
from pipeline.support.storage import Location

Row = dict[str, object]

_SIDE = ["problem_id", "is_open"]
"""A problem is told by its open deviations or, if it has none, by those that have just ended."""
_IS_TOLD = pl.col("is_open") == pl.col("is_open").any().over("problem_id")
_LESSER_WEIGHT = 1 / 4
"""That of a device in a rollout, which is meant, or with a mild reading, which may be noise."""

_NO_PART = 1 << 20
"""Deeper than any path, so that a path is in a part only if it is so on all devices."""

_IS_SEEN = pl.col("is_compared") & pl.col("last_deviated").is_null()
_COUNTS_TONIGHT = (
    pl.col("deviates")
    & pl.col("is_compared")
    & ((pl.col("change") != "unknown") | pl.col("last_deviated").is_not_null())
)
"""The deviations for which a device drifts."""

_ALIKE = {
    "status": pl.col("status"),
    "target": pl.col("target_value"),
    "value": pl.col("observed_value"),
    "source": pl.col("target_source"),
    "majority": pl.col("peers").hash(1)
    ^ pl.col("agreeing").hash(2)
    ^ pl.col("last_agreed").hash(3),
}
"""For each of these, a path `has_one_` if all its devices have the same."""
_DEVICE_COUNTS = ("devices", "joined", "recovered", "missed", "unrepaired", *SEVERITIES)


def _rank_of(severity: str) -> pl.Expr:
    """Returns the position in `SEVERITIES`: 0 for minor, 1 for major and 2 for critical."""
    is_minor, is_critical = (pl.col(severity).eq_missing(name) for name in SEVERITIES[::2])
    return 1 - is_minor.cast(pl.Int8) + is_critical


class _PathTotals(Totals):
    """Adds up the members of each problem at each path, and keeps the `WORST` of them."""

    def __init__(self, scratch: Scratch) -> None:
        super().__init__(
            scratch,
            [*_SIDE, "path"],
            pl.col("count").sum(),
            pl.col("rank", "size", "part_depth", "^last_hash_.*$").max(),
            pl.col("since", "first_sighting", "^first_hash_.*$").min(),
            pl.col("accepted").drop_nulls().min(),
            pl.col("is_accepted").all(),
            pl.col("row"),
        )

    def grouped(self, rows: pl.DataFrame) -> pl.DataFrame:
        totals = super().grouped(rows.with_row_index("row"))
        candidates = totals.select("row").with_row_index("group").explode("row")
        for name in ("size", "delta"):
            if rows[name].count():
                far = pl.col("far")
                candidates = candidates.with_columns(
                    far=rows[name].abs().fill_null(0)[candidates["row"]]
                )
                candidates = candidates.filter(far == far.max().over("group"))
        first = pl.col("row").min_by("doc_id")
        candidates = candidates.with_columns(rows["doc_id"][candidates["row"]])
        worst = candidates.group_by("group").agg(first).sort("group")["row"]
        return totals.drop("row").hstack(rows[list(WORST)][worst])


class Overview:
    """Takes a date's devices and drift, a partition at a time. The rows have a `device` number."""

    def __init__(self, scratch: Scratch, rollouts: pl.Series) -> None:
        self._rollouts = rollouts
        self._presences: list[tuple[str, bool | None, int]] = []
        self._counts, self._fleet = Counter[str](), 0
        count = pl.col("count").sum()
        self._holders = Totals(scratch, ["value", "label"], count)
        self._labels = Totals(scratch, [*_SIDE, "label", "value"], count)
        self._devices = Totals(scratch, ["problem_id"], pl.col(_DEVICE_COUNTS).sum())
        self._followers = Totals(scratch, ["problem_id"], pl.col("followed").sum())
        self._paths = _PathTotals(scratch)

    def add(self, devices: pl.DataFrame, drift: pl.DataFrame) -> None:
        is_compared = devices.select(IS_COMPARED).to_series()
        drift = drift.with_columns(is_compared=is_compared[drift["device"]])
        self._count(devices, drift)
        members = _members(drift)
        hashes = members.select(**{name: value.hash() for name, value in _ALIKE.items()})
        ends = (one.alias(f"{end}_hash_{one.name}") for one in hashes for end in ("first", "last"))
        self._paths.add(members.with_columns(*ends, count=1))
        by_device = members.group_by("problem_id", "device").agg(
            pl.col("is_open", "was_open", "is_seen", "is_unrepaired").any(),
            pl.col("open_rank").max(),
        )
        is_open, was_open = pl.col("is_open"), pl.col("was_open")
        self._devices.add(
            by_device.select(
                "problem_id",
                devices=is_open,
                joined=is_open & ~was_open,
                recovered=was_open & ~is_open,
                missed=is_open & ~pl.col("is_seen"),
                unrepaired="is_unrepaired",
                **{name: pl.col("open_rank") == rank for rank, name in enumerate(SEVERITIES)},
            )
        )
        is_in_fleet = (pl.col("presence") != "gone") & pl.col("last_seen").is_not_null()
        labels = labels_of(devices.select("device", "labels", is_in_fleet=is_in_fleet))
        self._fleet += devices.select(is_in_fleet.sum()).item()
        self._holders.add(labels.filter("is_in_fleet"))
        self._labels.add(by_device[[*_SIDE, "device"]].join(labels, "device"))

    def add_followers(self, followers: pl.DataFrame) -> None:
        self._followers.add(followers.select("problem_id", followed=1))

    def counts(self) -> Row:
        """Returns the counts of `TOTALS`."""
        return vars(Standing.of(self._presences)) | dict(self._counts)

    def paths(self, lifecycles: pl.DataFrame) -> pl.DataFrame:
        """Returns each problem's `paths`, with the facts of the one `path` that tells most.

        A title names the `part` in its place: the path, or an object around it that is all missing.
        """
        rows = self._paths.result(lambda paths: paths.filter(_IS_TOLD))
        # A rollout's title gives the new value of one path.
        is_rollout = pl.col("problem_id").is_in(self._rollouts.implode())
        is_in_a_part = (pl.col("part_depth") < _NO_PART) & ~is_rollout
        rows = rows.with_columns(
            part=pl.when(is_in_a_part).then(PART).otherwise(pl.col("path").cast(pl.String)),
            is_in_a_part=is_in_a_part,
            is_rollout=is_rollout,
            **{
                f"has_one_{name}": pl.col(f"first_hash_{name}") == pl.col(f"last_hash_{name}")
                for name in _ALIKE
            },
        ).drop("^.*_hash_.*$")
        of_a_fault = pl.when(~pl.col("is_rollout"))
        most_telling_first = (
            of_a_fault.then(-pl.col("rank")),
            -pl.col("count"),
            of_a_fault.then(-pl.col("size").fill_null(0)),
            ~pl.col("is_in_a_part"),
            "path",
        )
        lead = pl.col(*WORST, "path", "part", "is_in_a_part", "is_rollout", "^has_one_.*$").first()
        return (
            rows.sort(most_telling_first)
            .group_by("problem_id")
            .agg(
                lead,
                pl.col("rank", "size").max(),
                pl.col("since", "first_sighting").min(),
                devices_at_path=pl.col("count").first(),
                part_count=pl.col("part").n_unique(),
                lacks_a_part=(pl.col("is_in_a_part") & pl.col("observed_type").is_null()).any(),
                are_all_mild=(pl.col("size") < MILD).fill_null(False).all(),
                paths=pl.col("path").cast(pl.String).sort(),
                accepted=pl.when(pl.col("is_accepted").all()).then(pl.col("accepted").min()),
            )
            .join(lifecycles.with_columns(began="opened"), "problem_id")
        )

    def problems(self, paths: pl.DataFrame, run_date: date) -> pl.DataFrame:
        """Returns the rows of `PROBLEMS` that have an `urgency`, in that order."""
        devices = pl.col("devices")
        counts = self._devices.result().with_columns(pl.col(_DEVICE_COUNTS).cast(pl.Int64))
        told = counts.select(
            "problem_id", members=pl.when(devices > 0).then(devices).otherwise("recovered")
        )
        holders = self._holders.result()
        labels = self._labels.result(
            lambda rows: best_labels(rows.filter(_IS_TOLD), told, holders, self._fleet)
        )
        ended_by = first_that_holds(
            [
                (pl.col("endings") == 0, None),
                *(
                    (is_most(pl.col(f"by_{cause}"), pl.col("endings")), cause)
                    for cause in ("device", "target", "rules")
                ),
            ]
        )
        facts = (
            paths.join(counts, "problem_id")
            .join(labels, "problem_id", "left")
            .join(self._followers.result(), "problem_id", "left")
            .with_columns(
                followed=pl.when("is_rollout").then(pl.col("followed").fill_null(0)),
                severity=pl.lit(pl.Series(SEVERITIES)).gather(pl.col("rank")),
                ended_by=ended_by,
            )
        )
        facts = _in_order(facts)
        return conformed(facts.with_columns(title_parts=titles_of(facts, run_date)), PROBLEMS)

    def _count(self, devices: pl.DataFrame, drift: pl.DataFrame) -> None:
        self._presences += presences(devices)
        change, has_drift = pl.col("change"), pl.col("deviations") > 0
        kinds = "new", "persisting", "fixed", "excused", "unknown"
        leaves = drift.select(
            *((change == kind).sum().alias(kind) for kind in kinds),
            fixed_by_target=((change == "fixed") & (pl.col("cause") == "target")).sum(),
        )
        self._counts.update(leaves.row(0, named=True))
        is_missed = ~pl.col("seen") & (pl.col("presence") != "gone")
        lags = pl.col("problem_id").is_in(self._rollouts.implode())
        counting = drift.select("device", lags=lags, counts=_COUNTS_TONIGHT).filter("counts")
        only_lag = counting.group_by("device").agg(pl.col("lags").all())["lags"]
        self._counts.update(
            missed_with_drift=devices.select((is_missed & has_drift).sum()).item(),
            awaiting_rollouts=int(only_lag.sum()),
        )


def overview_of(state: State, ids: pl.Series, scratch: Location) -> tuple[Row, pl.DataFrame]:
    """Returns the counts and the problems of some devices of a stored step."""
    known = pl.concat(state_frames(state, LIFECYCLES))
    overview = Overview(Scratch(scratch), known.filter(cause="target")["problem_id"])
    chosen = ids.to_frame("doc_id")
    for devices, file in zip(state_frames(state, DEVICES), state.files_of(DRIFT), strict=True):
        devices = devices.join(chosen, "doc_id", "semi").with_row_index("device")
        drift = file_rows(file, DRIFT, pl.col("doc_id").is_in(devices["doc_id"].implode()))
        overview.add(devices, drift.join(devices["doc_id", "device"], "doc_id"))
    for followers in state_frames(state, FOLLOWERS):
        overview.add_followers(followers.join(chosen, "doc_id", "semi"))
    paths = overview.paths(known)
    if len(ids) < state.rows(DEVICES):
        # A problem may have opened on other devices, and reached these only later.
        paths = paths.with_columns(began=pl.max_horizontal("opened", "since"))
    return overview.counts(), overview.problems(paths, state.run_date)


def _members(drift: pl.DataFrame) -> pl.DataFrame:
    """Returns each problem with each deviation that is open in it, or that has just left it."""
    of_both = (
        *("device", "path", "since", pl.col("part_depth").fill_null(_NO_PART)),
        pl.when("may_be_older").then("since").alias("first_sighting"),
    )
    is_open = (
        drift.lazy()
        .filter(IS_OPEN)
        .with_columns(pl.when(~IS_A_NUMERIC_SETTING.fill_null(False)).then("delta"))
        .select(
            *(*of_both, "problem_id", "size", *WORST),
            is_open=True,
            was_open=pl.col("previous_problem_id").eq_missing(pl.col("problem_id")),
            is_seen=_IS_SEEN,
            rank=_rank_of("severity"),
            open_rank=_rank_of("severity"),
            is_accepted=False,
        )
    )
    has_left = (
        drift.lazy()
        .drop_nulls("ending")
        .select(
            *(*of_both, "doc_id", "accepted"),
            problem_id="previous_problem_id",
            target_value="previous_target_value",
            is_open=False,
            was_open=True,
            rank=_rank_of("previous_severity"),
            is_accepted=pl.col("accepted").is_not_null(),
            is_unrepaired=pl.col("ending") != "device",
        )
    )
    return pl.concat([is_open, has_left], how="diagonal").collect(engine="in-memory")


def _in_order(facts: pl.DataFrame) -> pl.DataFrame:
    """The widest problems, the farthest readings and the missing parts take turns."""
    devices, is_fault = pl.col("devices"), ~pl.col("is_rollout")
    weight = pl.when(is_fault & ~pl.col("are_all_mild")).then(1).otherwise(_LESSER_WEIGHT)
    facts = facts.with_columns(
        is_closed=devices == 0,
        is_old=~pl.col("state").is_in(["opened", "reopened"]),
        reach=devices * weight,
    ).sort(-pl.col("reach"), -pl.col("recovered"), -pl.col("size"), "problem_id", nulls_last=True)
    tier = [pl.col("is_closed"), -pl.col("rank"), pl.col("is_old")]
    lists = (
        pl.when(devices >= MANY).then("reach"),
        pl.when(is_fault & (pl.col("size") >= MILD)).then("size"),
        pl.when("lacks_a_part").then("reach"),
    )
    turn = pl.min_horizontal(by.rank("ordinal", descending=True).over(tier) for by in lists)
    return facts.sort(*tier, turn, nulls_last=True, maintain_order=True).with_row_index(
        "urgency", 1
    )


_NO_LABELS = pl.DataFrame(
    schema={
        **dict.fromkeys(("problem_id", "label"), pl.Categorical),
        "with_label": pl.Int32,
        "label_values": pl.List(pl.String),
    }
)


def labels_of(devices: pl.DataFrame) -> pl.DataFrame:
    entries = devices.with_columns(pl.col("labels").map.entries()).explode("labels")
    rows = entries.unnest("labels").rename({"key": "label"}).drop_nulls("label")
    return rows.cast(dict.fromkeys(("label", "value"), pl.Categorical)).with_columns(count=1)


def best_labels(
    counts: pl.DataFrame, told: pl.DataFrame, holders: pl.DataFrame, fleet: int
) -> pl.DataFrame:
    """Returns the `label`, with its `label_values`, that best explains each problem that has one.

    With the values that are hit hardest first, each row stands for its value and those before it.
    Chance would give the first one's evidence in under 1 of 1,000 problems, and each further one's
    in under 1 of 20, however many there are to guess.
    """
    if counts.is_empty():
        return _NO_LABELS
    labels_to_guess = max(holders["label"].n_unique(), 1)
    holders = holders.select("label", "value", holders="count", values=pl.len().over("label"))
    of_a_label = ["problem_id", "label"]
    inside, members, holding = (
        pl.col(name).cast(pl.Float64) for name in ("with_label", "members", "holders")
    )
    stands_out = (2 * inside >= members) & (
        inside * (fleet - holding) >= 3 * (members - inside) * holding
    )
    guesses = pl.col("taken") * (20 * pl.col("values")).log() + math.log(50 * labels_to_guess)
    rows = (
        counts.join(told, "problem_id")
        .join(holders, ["label", "value"])
        .sort(-pl.col("count") / pl.col("holders"), -pl.col("holders"), "value")
        .with_columns(
            taken=pl.col("count").cum_count().over(of_a_label),
            with_label=pl.col("count").cum_sum().over(of_a_label),
            holders=pl.col("holders").cum_sum().over(of_a_label),
        )
    )
    best = (
        rows.filter(stands_out)
        .with_columns(score=(_evidence(inside, holding, members, fleet) - guesses).round(6))
        .filter(pl.col("score") > 0)
        .sort(-pl.col("score"), "label", "taken")
        .unique("problem_id", keep="first")
    )
    return (
        rows.join(best.select(*of_a_label, enough="taken"), of_a_label)
        .filter(pl.col("taken") <= pl.col("enough"))
        .group_by(of_a_label)
        .agg(pl.col("with_label").max(), label_values=pl.col("value").cast(pl.String).sort())
    )


def _evidence(inside: pl.Expr, holders: pl.Expr, members: pl.Expr, fleet: int) -> pl.Expr:
    """How well a label picks out a group: the log-likelihood ratio of their two-by-two table."""
    cells_with_row_and_column = [
        (inside, holders, members),
        (holders - inside, holders, fleet - members),
        (members - inside, fleet - holders, members),
        (fleet - holders - members + inside, fleet - holders, fleet - members),
    ]
    return pl.sum_horizontal(
        cell * (cell.clip(1) * fleet / (row * column).clip(1)).log()
        for cell, row, column in cells_with_row_and_column
    )
