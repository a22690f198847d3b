"""Works out a date's counts, and each problem's label, rank and title.

The step stores them for the whole fleet. Under `--where`, a reader works them out for some devices.
"""

import math
from collections import Counter
from datetime import date

import polars as pl

from pipeline.history.changes import IS_NUMERIC_SETTING
from pipeline.history.devices import IS_COMPARED, count_presences
from pipeline.history.frames import (
    RunningTotals,
    Scratch,
    case_when,
    cast_to_table,
    read_state_file,
    read_state_table,
)
from pipeline.history.kinds import is_most
from pipeline.history.leaves import SUBTREE_PATH
from pipeline.history.problems import IS_OPEN
from pipeline.history.standing import Standing
from pipeline.history.state_folders import State
from pipeline.history.tables import (
    DEVICES,
    DRIFT,
    FOLLOWERS,
    LIFECYCLES,
    MANY_DEVICES,
    MILD_FACTOR,
    PROBLEMS,
)
from pipeline.history.titles import WORST_COLUMNS, make_titles
from pipeline.report.tables import SEVERITIES
from pipeline.support.storage import Location

_Row = dict[str, object]

_GROUP = ["problem_id", "is_open"]
_IS_DESCRIBED = pl.col("is_open") == pl.col("is_open").any().over("problem_id")
"""A problem is described by its open deviations or, if it has none, by those that just ended."""
_LOW_WEIGHT = 1 / 4
"""The weight of a device in a rollout, which is meant, or with a mild reading, perhaps noise."""
_NO_SUBTREE = 1 << 20
"""A depth beyond any path's, so that a path is in a subtree only if it is so on all devices."""

_IS_SEEN = pl.col("is_compared") & pl.col("last_deviated").is_null()
_COUNTS_AS_DRIFT = (
    pl.col("deviates")
    & pl.col("is_compared")
    & ((pl.col("change") != "unknown") | pl.col("last_deviated").is_not_null())
)
"""The deviations for which a device drifts."""

_MAY_DIFFER = {
    "status": pl.col("status"),
    "target": pl.col("target_value"),
    "value": pl.col("observed_value"),
    "source": pl.col("target_source"),
    "majority": pl.col("peers").hash(1)
    ^ pl.col("agreeing").hash(2)
    ^ pl.col("last_agreed").hash(3),
}
"""Each gives a path a flag such as `has_one_status`: whether all its devices have the same."""
_DEVICE_COUNTS = ("devices", "joined", "recovered", "missed", "unrepaired", *SEVERITIES)
_ODDS_PER_LABEL, _ODDS_PER_VALUE = 50, 20
"""Chance may explain a label's first value in 1 of 50 * 20 problems, and each next in 1 of 20."""
_NO_LABELS = pl.DataFrame(
    schema={
        **dict.fromkeys(("problem_id", "label"), pl.Categorical),
        "with_label": pl.Int32,
        "label_values": pl.List(pl.String),
    }
)


def _severity_rank(severity: str) -> pl.Expr:
    """Returns the position in `SEVERITIES`: 0 for minor, 1 for major and 2 for critical."""
    is_minor, is_critical = (pl.col(severity).eq_missing(name) for name in SEVERITIES[::2])
    return 1 - is_minor.cast(pl.Int8) + is_critical


class _PathTotals(RunningTotals):
    """Adds up the deviations of each problem at each path, and keeps the row that is worst."""

    def __init__(self, scratch: Scratch) -> None:
        super().__init__(
            scratch,
            [*_GROUP, "path"],
            pl.col("count").sum(),
            pl.col("rank", "size", "part_depth", "^last_hash_.*$").max(),
            pl.col("since", "first_sighting", "^first_hash_.*$").min(),
            pl.col("accepted").drop_nulls().min(),
            pl.col("is_accepted").all(),
            pl.col("row"),
        )

    def group(self, rows: pl.DataFrame) -> pl.DataFrame:
        totals = super().group(rows.with_row_index("row"))
        candidates = totals.select("row").with_row_index("group").explode("row")
        for name in ("size", "delta"):
            if rows[name].count():
                distances = rows[name].abs().fill_null(0)[candidates["row"]]
                is_worst = pl.col("distance") == pl.col("distance").max().over("group")
                candidates = candidates.with_columns(distance=distances).filter(is_worst)
        first = pl.col("row").min_by("doc_id")
        candidates = candidates.with_columns(rows["doc_id"][candidates["row"]])
        worst = candidates.group_by("group").agg(first).sort("group")["row"]
        return totals.drop("row").hstack(rows[list(WORST_COLUMNS)][worst])


class Overview:
    """Takes a date's devices and drift, a partition at a time. The rows have a `device` number."""

    def __init__(self, scratch: Scratch, rollouts: pl.Series) -> None:
        self._rollouts = rollouts
        self._presences: list[tuple[str, bool | None, int]] = []
        self._counts, self._fleet_size = Counter[str](), 0
        count = pl.col("count").sum()
        self._holders = RunningTotals(scratch, ["value", "label"], count)
        self._labels = RunningTotals(scratch, [*_GROUP, "label", "value"], count)
        self._devices = RunningTotals(scratch, ["problem_id"], pl.col(_DEVICE_COUNTS).sum())
        self._followers = RunningTotals(scratch, ["problem_id"], pl.col("followed").sum())
        self._paths = _PathTotals(scratch)

    def add(self, devices: pl.DataFrame, drift: pl.DataFrame) -> None:
        is_compared = devices.select(IS_COMPARED).to_series()
        drift = drift.with_columns(is_compared=is_compared[drift["device"]])
        self._count(devices, drift)
        members = _list_members(drift)
        hashes = members.select(**{name: value.hash() for name, value in _MAY_DIFFER.items()})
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
        labels = _explode_labels(devices.select("device", "labels", is_in_fleet=is_in_fleet))
        self._fleet_size += devices.select(is_in_fleet.sum()).item()
        self._holders.add(labels.filter("is_in_fleet"))
        self._labels.add(by_device[[*_GROUP, "device"]].join(labels, "device"))

    def add_followers(self, followers: pl.DataFrame) -> None:
        self._followers.add(followers.select("problem_id", followed=1))

    def counts(self) -> _Row:
        """Returns the counts of `TOTALS`."""
        return vars(Standing.of(self._presences)) | dict(self._counts)

    def paths(self, lifecycles: pl.DataFrame) -> pl.DataFrame:
        """Returns each problem's `paths`, with the facts of the one `path` that leads its title.

        The title names the `node`: that path, or the wholly missing or unexpected subtree around
        it.
        """
        rows = self._paths.result(lambda paths: paths.filter(_IS_DESCRIBED))
        # A rollout's title gives the new value of one path.
        is_rollout = pl.col("problem_id").is_in(self._rollouts.implode())
        is_in_subtree = (pl.col("part_depth") < _NO_SUBTREE) & ~is_rollout
        rows = rows.with_columns(
            node=pl.when(is_in_subtree)
            .then(SUBTREE_PATH)
            .otherwise(pl.col("path").cast(pl.String)),
            is_in_subtree=is_in_subtree,
            is_rollout=is_rollout,
            **{
                f"has_one_{name}": pl.col(f"first_hash_{name}") == pl.col(f"last_hash_{name}")
                for name in _MAY_DIFFER
            },
        ).drop("^.*_hash_.*$")
        if_fault = pl.when(~pl.col("is_rollout"))
        lead_first = (
            if_fault.then(-pl.col("rank")),
            -pl.col("count"),
            if_fault.then(-pl.col("size").fill_null(0)),
            ~pl.col("is_in_subtree"),
            "path",
        )
        lead = pl.col(
            *WORST_COLUMNS, "path", "node", "is_in_subtree", "is_rollout", "^has_one_.*$"
        ).first()
        return (
            rows.sort(lead_first)
            .group_by("problem_id")
            .agg(
                lead,
                pl.col("rank", "size").max(),
                pl.col("since", "first_sighting").min(),
                devices_at_path=pl.col("count").first(),
                node_count=pl.col("node").n_unique(),
                lacks_subtree=(pl.col("is_in_subtree") & pl.col("observed_type").is_null()).any(),
                are_all_mild=(pl.col("size") < MILD_FACTOR).fill_null(False).all(),
                paths=pl.col("path").cast(pl.String).sort(),
                accepted=pl.when(pl.col("is_accepted").all()).then(pl.col("accepted").min()),
            )
            .join(lifecycles.with_columns(began="opened"), "problem_id")
        )

    def problems(self, paths: pl.DataFrame, run_date: date) -> pl.DataFrame:
        """Returns the rows of `PROBLEMS` that have an `urgency`, in that order."""
        devices = pl.col("devices")
        counts = self._devices.result().with_columns(pl.col(_DEVICE_COUNTS).cast(pl.Int64))
        sizes = counts.select(
            "problem_id", members=pl.when(devices > 0).then(devices).otherwise("recovered")
        )
        holders = self._holders.result()
        labels = self._labels.result(
            lambda rows: _best_labels(rows.filter(_IS_DESCRIBED), sizes, holders, self._fleet_size)
        )
        ended_by = case_when(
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
        facts = _rank_by_urgency(facts)
        return cast_to_table(facts.with_columns(title_parts=make_titles(facts, run_date)), PROBLEMS)

    def _count(self, devices: pl.DataFrame, drift: pl.DataFrame) -> None:
        self._presences += count_presences(devices)
        change, has_drift = pl.col("change"), pl.col("deviations") > 0
        kinds = "new", "persisting", "fixed", "excused", "unknown"
        leaves = drift.select(
            *((change == kind).sum().alias(kind) for kind in kinds),
            fixed_by_target=((change == "fixed") & (pl.col("cause") == "target")).sum(),
        )
        self._counts.update(leaves.row(0, named=True))
        is_missed = ~pl.col("seen") & (pl.col("presence") != "gone")
        lags = pl.col("problem_id").is_in(self._rollouts.implode())
        counting = drift.select("device", lags=lags, counts=_COUNTS_AS_DRIFT).filter("counts")
        only_lag = counting.group_by("device").agg(pl.col("lags").all())["lags"]
        self._counts.update(
            missed_with_drift=devices.select((is_missed & has_drift).sum()).item(),
            awaiting_rollouts=int(only_lag.sum()),
        )


def compute_overview(state: State, ids: pl.Series, scratch: Location) -> tuple[_Row, pl.DataFrame]:
    """Returns the counts and the problems of some devices of a stored state."""
    known = pl.concat(read_state_table(state, LIFECYCLES))
    overview = Overview(Scratch(scratch), known.filter(cause="target")["problem_id"])
    chosen = ids.to_frame("doc_id")
    for devices, file in zip(read_state_table(state, DEVICES), state.files_of(DRIFT), strict=True):
        devices = devices.join(chosen, "doc_id", "semi").with_row_index("device")
        drift = read_state_file(file, DRIFT, pl.col("doc_id").is_in(devices["doc_id"].implode()))
        overview.add(devices, drift.join(devices["doc_id", "device"], "doc_id"))
    for followers in read_state_table(state, FOLLOWERS):
        overview.add_followers(followers.join(chosen, "doc_id", "semi"))
    paths = overview.paths(known)
    if len(ids) < state.rows(DEVICES):
        # A problem may have opened on other devices, and reached these only later.
        paths = paths.with_columns(began=pl.max_horizontal("opened", "since"))
    return overview.counts(), overview.problems(paths, state.run_date)


def _list_members(drift: pl.DataFrame) -> pl.DataFrame:
    """Returns each problem with each deviation that is open in it, or that has just left it."""
    common = (
        *("device", "path", "since", pl.col("part_depth").fill_null(_NO_SUBTREE)),
        pl.when("may_be_older").then("since").alias("first_sighting"),
    )
    is_open = (
        drift.lazy()
        .filter(IS_OPEN)
        .with_columns(pl.when(~IS_NUMERIC_SETTING.fill_null(False)).then("delta"))
        .select(
            *(*common, "problem_id", "size", *WORST_COLUMNS),
            is_open=True,
            was_open=pl.col("previous_problem_id").eq_missing(pl.col("problem_id")),
            is_seen=_IS_SEEN,
            rank=_severity_rank("severity"),
            open_rank=_severity_rank("severity"),
            is_accepted=False,
        )
    )
    has_left = (
        drift.lazy()
        .drop_nulls("ending")
        .select(
            *(*common, "doc_id", "accepted"),
            problem_id="previous_problem_id",
            target_value="previous_target_value",
            is_open=False,
            was_open=True,
            rank=_severity_rank("previous_severity"),
            is_accepted=pl.col("accepted").is_not_null(),
            is_unrepaired=pl.col("ending") != "device",
        )
    )
    return pl.concat([is_open, has_left], how="diagonal").collect(engine="in-memory")


def _rank_by_urgency(facts: pl.DataFrame) -> pl.DataFrame:
    """Adds `urgency`. The widest problems, farthest readings and missing subtrees take turns."""
    devices, is_fault = pl.col("devices"), ~pl.col("is_rollout")
    weight = pl.when(is_fault & ~pl.col("are_all_mild")).then(1).otherwise(_LOW_WEIGHT)
    facts = facts.with_columns(
        is_closed=devices == 0,
        is_old=~pl.col("state").is_in(["opened", "reopened"]),
        reach=devices * weight,
    ).sort(-pl.col("reach"), -pl.col("recovered"), -pl.col("size"), "problem_id", nulls_last=True)
    tier = [pl.col("is_closed"), -pl.col("rank"), pl.col("is_old")]
    lists = (
        pl.when(devices >= MANY_DEVICES).then("reach"),
        pl.when(is_fault & (pl.col("size") >= MILD_FACTOR)).then("size"),
        pl.when("lacks_subtree").then("reach"),
    )
    turn = pl.min_horizontal(by.rank("ordinal", descending=True).over(tier) for by in lists)
    facts = facts.sort(*tier, turn, nulls_last=True, maintain_order=True)
    return facts.with_row_index("urgency", 1)


def _explode_labels(devices: pl.DataFrame) -> pl.DataFrame:
    entries = devices.with_columns(pl.col("labels").map.entries()).explode("labels")
    rows = entries.unnest("labels").rename({"key": "label"}).drop_nulls("label")
    return rows.cast(dict.fromkeys(("label", "value"), pl.Categorical)).with_columns(count=1)


def _best_labels(
    counts: pl.DataFrame, sizes: pl.DataFrame, holders: pl.DataFrame, fleet_size: int
) -> pl.DataFrame:
    """Returns the `label`, with its `label_values`, that best explains each problem that has one.

    The values that are hit hardest come first, and each row stands for its value and those before.
    The evidence has to beat chance, allowing for the number of labels and values there are to try.
    """
    if counts.is_empty():
        return _NO_LABELS
    labels_to_guess = max(holders["label"].n_unique(), 1)
    holders = holders.select("label", "value", holders="count", values=pl.len().over("label"))
    label_key = ["problem_id", "label"]
    inside, members, holding = (
        pl.col(name).cast(pl.Float64) for name in ("with_label", "members", "holders")
    )
    stands_out = (2 * inside >= members) & (
        inside * (fleet_size - holding) >= 3 * (members - inside) * holding
    )
    guesses = pl.col("taken") * (_ODDS_PER_VALUE * pl.col("values")).log()
    guesses += math.log(_ODDS_PER_LABEL * labels_to_guess)
    rows = (
        counts.join(sizes, "problem_id")
        .join(holders, ["label", "value"])
        .sort(-pl.col("count") / pl.col("holders"), -pl.col("holders"), "value")
        .with_columns(
            taken=pl.col("count").cum_count().over(label_key),
            with_label=pl.col("count").cum_sum().over(label_key),
            holders=pl.col("holders").cum_sum().over(label_key),
        )
    )
    best = (
        rows.filter(stands_out)
        .with_columns(score=(_evidence(inside, holding, members, fleet_size) - guesses).round(6))
        .filter(pl.col("score") > 0)
        .sort(-pl.col("score"), "label", "taken")
        .unique("problem_id", keep="first")
    )
    return (
        rows.join(best.select(*label_key, enough="taken"), label_key)
        .filter(pl.col("taken") <= pl.col("enough"))
        .group_by(label_key)
        .agg(pl.col("with_label").max(), label_values=pl.col("value").cast(pl.String).sort())
    )


def _evidence(inside: pl.Expr, holders: pl.Expr, members: pl.Expr, fleet_size: int) -> pl.Expr:
    """Returns how well a label picks out a group: the log-likelihood ratio of their 2x2 table."""
    cells_with_row_and_column = [
        (inside, holders, members),
        (holders - inside, holders, fleet_size - members),
        (members - inside, fleet_size - holders, members),
        (fleet_size - holders - members + inside, fleet_size - holders, fleet_size - members),
    ]
    return pl.sum_horizontal(
        cell * (cell.clip(1) * fleet_size / (row * column).clip(1)).log()
        for cell, row, column in cells_with_row_and_column
    )
