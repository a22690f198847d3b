"""The history against a plain model, after seeded runs, reruns, prunes, kills and old releases."""

import json
import os
import random
import shutil
from collections import Counter, defaultdict
from datetime import date, timedelta
from decimal import Decimal
from functools import partial

import duckdb
import pyarrow.parquet as pq
import pytest

import pipeline
from pipeline.report.format import today
from tests.history.model import Model, Night
from tests.support import (
    ROOT,
    all_if_thorough,
    history_files,
    in_small_partitions,
    query,
    stored_states,
    without_history,
    write_lines,
)

CHANGES = ("new", "persisting", "fixed", "excused", "unknown")
FIRST_RELEASE = next((ROOT / "tests/reports/format-1").iterdir())
TOLERANT = {"tolerances": [{"field": "/a", "tolerance_abs": 0.2}]}
COOL = {"expect": [{"field": "**/t", "max": 60}]}
OLD_RULES = [
    TOLERANT,
    TOLERANT,
    {"default_tolerance_ratio": 0.5},
    {"ignore_fields": ["/b"]},
    {"allow_unexpected": True},
]
POLICIES = [
    TOLERANT | {"waivers": [{"fields": ["/a"], "until": "2024-02-10", "reason": "r"}]},
    TOLERANT | {"secret_fields": ["/b"]},
    {"expect": [{"field": "/a", "max": 4.2}]},
    {"expect": [{"field": "/a", "max": 4.2}], "ignore_fields": ["/c"]},
    COOL,
    COOL | {"waivers": [{"fields": ["/t"], "until": "2024-03-10", "reason": "r"}]},
    {"allow_unexpected": True, "overrides": [{"when": {"site": "A"}} | COOL]},
    {"default_tolerance_ratio": 0.5, "overrides": [{"when": {"site": "A"}} | TOLERANT]},
]


def as_first_released(report):
    """Takes from a date all that the first release did not write."""
    for table in ("peer_paths", "expectations_met"):
        shutil.rmtree(report.folder / table)
    for file in report.folder.glob("*/*.parquet"):
        columns = pq.read_schema(next((FIRST_RELEASE / file.parent.name).iterdir())).names
        pq.write_table(pq.read_table(file, columns=columns, partitioning=None), file)
    first = json.loads((FIRST_RELEASE / "manifest.json").read_text())
    manifest = {name: report.manifest[name] for name in first} | {"tool_version": "0.1.0"}
    counts = report.counts | {"nothing_to_judge": report.counts["untargeted"]}
    manifest["counts"] = {name: counts[name] for name in first["counts"]}
    manifest["files"] = [name for name in manifest["files"] if (report.folder / name).exists()]
    (report.folder / "manifest.json").write_text(json.dumps(manifest))


def device(rng):
    def side(values):
        return {path: rng.choice(values) for path in "abc" if rng.random() < 0.9}

    target = side([4, 4, 4.0, 5]) if rng.random() < 0.95 else {}
    observed = side([4, 4, 4.2, 5]) | rng.choice([{}, {"t": 50}, {"t": 95}])
    label = rng.choice([{"site": "A"}] * 5 + [{"site": "B"}, {}, {}])
    return {"target": target, "observed": observed} | label


def run_night(run, rng, day, devices, rules):
    """As pairs, which may bring options, or as feeds, in which a device may be silent."""
    fates = {doc_id: rng.choice(["seen"] * 5 + ["absent", "silent", "bad"]) for doc_id in devices}
    records = [
        {"doc_id": doc_id} | one for doc_id, one in devices.items() if fates[doc_id] != "absent"
    ]
    records = [one | {"observed": 1} if fates[one["doc_id"]] == "bad" else one for one in records]
    records.append({"doc_id": "anchor", "target": {"z": 1}, "observed": {"z": 1}})
    settings = {"run_date": day, "rules": rules, "labels": {"site": "/site"}}
    settings["only_deviations"] = rng.random() < 0.3
    if rng.random() < 0.5:
        own = [{"default_tolerance_ratio": 0.3} if rng.random() < 0.1 else {} for _ in records]
        return run(map(dict.__or__, records, own), **settings)
    heard = [one for one in records if fates.get(one["doc_id"]) != "silent"]
    feeds = {"target": write_lines("t.jsonl", records), "observed": write_lines("o.jsonl", heard)}
    return run(**feeds, target_at="/target", observed_at="/observed", **settings)


class Fleet:
    """What each device really was on each date, and a report that anything may happen to."""

    def __init__(self, seed, run, cli):
        self.rng, self.run, self.cli = random.Random(seed), run, cli
        self.truth, self.rules = {}, {}
        rng, day, rules = self.rng, date(2024, 2, 1), POLICIES[-1 - seed % 4]
        devices = {f"d{n}": device(rng) for n in range(25)}
        for night in range(7):
            day += timedelta(
                370 if (night, seed % 4) == (4, 1) else rng.choice([1, 1, 1, 2, 15, 29])
            )
            devices = {
                doc_id: device(rng) if rng.random() < 0.4 else as_it_was
                for doc_id, as_it_was in devices.items()
            }
            rules = rng.choice(OLD_RULES + POLICIES) if rng.random() < 0.5 else rules
            self.truth[day], self.rules[day] = devices, rules
        self.nights, self.alone, self.pruned = {}, {}, date.min
        self.secrets, self.ways = set(), {}

    def publish(self, day, *, as_before=False):
        """Runs a date in one of three ways, and returns whether its history is stored."""
        way = self.rng.choice(["whole", "whole", "killed", "by an earlier release"])
        if as_before:
            way, seed = self.ways[day]
        else:
            way, seed = self.ways[day] = way, self.rng.random()
        rng = random.Random(seed)
        # A run that is killed may have stored any part of its history, and has removed nothing.
        stays = {"whole": None, "killed": lambda _: self.rng.random() < 0.6}.get(
            way, lambda _: False
        )
        night = day, self.truth[day], self.rules[day]
        run = partial(self.run, replace=True)
        if stays is None:
            report = run_night(run, rng, *night)
        else:
            with without_history("report", but=stays):
                report = run_night(run, rng, *night)
        if way == "by an earlier release":
            is_first = self.rules[day] in OLD_RULES and rng.random() < 0.5
            (as_first_released if is_first else as_def4c54)(report)
        (self.nights if day > self.pruned else self.alone)[day] = Night.of(report)
        self.secrets.update(self.rules[day].get("secret_fields", ()))
        return way == "whole"

    def prune(self):
        first_kept = self.rng.choice([day for day in sorted(self.nights) if day > self.pruned][:3])
        assert self.cli("prune", "report", "--keep-days", (today() - first_kept).days).code == 0
        self.pruned = max((day for day in self.nights if day < first_kept), default=date.min)
        self.alone = {}
        return True

    def upset_the_first_kept_date(self):
        """Runs it again on the same input, or damages its state."""
        day = min(day for day in self.nights if day > self.pruned)
        if self.rng.random() < 0.5:
            return self.publish(day, as_before=True)
        self.rng.choice(history_files(pattern=f"step.{day}.*/*")).write_bytes(b"damaged")
        return self.rng.random() < 0.5 and self.cli("refresh", "report").code == 0


def as_def4c54(report):
    manifest = {name: value for name, value in report.manifest.items() if name != "replaces"}
    (report.folder / "manifest.json").write_text(json.dumps(manifest | {"tool_version": "0.4.0"}))


def true_cause(now, before, path, change):
    def value(device, side):
        return Decimal(str(device[side][path[1:]])) if path[1:] in device[side] else None

    if value(now, "target") != value(before, "target"):
        return "target"
    return (
        "rules"
        if change == "new" and value(now, "observed") == value(before, "observed")
        else "device"
    )


def assert_views_are_the_models(db, fleet):
    def rows(query):
        return Counter(db.execute(query).fetchall())

    model = Model(fleet.nights, fleet.secrets)
    alone = [Model({day: night}) for day, night in fleet.alone.items()]

    def by_date(rows_of):
        kept = (row for row in rows_of(model) if row[0] > fleet.pruned)
        return Counter([*kept, *(row for other in alone for row in rows_of(other))])

    assert rows("SELECT run_date, doc_id, path, change FROM drift_changes") == by_date(
        Model.changes
    )
    sightings = "SELECT run_date, doc_id, presence, last_seen, labels.site FROM sightings"
    assert rows(sightings) == by_date(Model.sightings)
    absent = "SELECT run_date, doc_id, previous_run_date, labels.site FROM absent_documents"
    assert rows(absent) == by_date(Model.absent_documents)
    assert rows("SELECT doc_id, path, opened, closed, runs FROM episodes") == Counter(
        row for row in model.episodes() if (row[3] or date.max) > fleet.pruned
    )
    assert rows("SELECT run_date, drifting FROM runs") == by_date(Model.drifting)
    open_drift = "SELECT doc_id, path, since, runs, last_seen, observed_value FROM open_drift"
    assert rows(open_drift) == Counter(model.open_drift())

    causes = "SELECT run_date, last_seen, doc_id, path, change, cause FROM drift_changes"
    for day, last, doc_id, path, change, cause in rows(causes):
        if change not in ("new", "fixed") or last is None:
            assert cause is None
            continue
        if change == "fixed":
            before = max(one for one in model.dates if one < day)
            last = model.open[before, doc_id][path].days[-1] if day > fleet.pruned else last
        both = [model.leaves[date_, doc_id].get(path) for date_ in (day, last)]
        # The first release did not mark silent documents, whose values are not the device's.
        is_real = all("waived" in model.documents[date_, doc_id] for date_ in (day, last))
        is_known = all(row and "***" not in row.values() for row in both) and (
            last > fleet.pruned or (change == "fixed" and path != "/b")
        )
        if is_real and (cause or is_known):
            now, before = fleet.truth[day][doc_id], fleet.truth[last][doc_id]
            truth = true_cause(now, before, path, change)
            if change == "new" and both[1] and both[1].get("waiver"):
                has_ended = truth == "rules" or not fleet.rules[day].get("waivers")
                assert cause == "waiver" if has_ended else cause in ("waiver", truth)
            else:
                assert cause == truth


def assert_problems_hold(db, fleet):
    """Each open deviation is in one problem, whose rows tell one story under one id."""
    changes = "SELECT run_date, doc_id, path, problem_id FROM drift_changes"
    model, members = Model(fleet.nights, fleet.secrets), defaultdict(lambda: defaultdict(set))
    for day, doc_id, path, problem_id in db.execute(changes).fetchall():
        assert problem_id is not None
        if day > fleet.pruned and path in model.open[day, doc_id]:
            members[day][problem_id].add((doc_id, path))
    in_episodes = "SELECT doc_id, path, problem_id FROM episodes WHERE closed IS NULL"
    in_open_drift = db.execute("SELECT doc_id, path, problem_id FROM open_drift").fetchall()
    latest = members[model.dates[-1]]
    assert sorted(in_open_drift) == sorted((*row, id_) for id_ in latest for row in latest[id_])
    assert set(in_open_drift) <= set(db.execute(in_episodes).fetchall())

    problems = db.sql("FROM problems ORDER BY run_date, urgency").to_arrow_table().to_pylist()
    last_rows, before = {}, None if fleet.pruned > date.min else {}
    for day in (day for day in model.dates if day > fleet.pruned):
        rows, now = [row for row in problems if row["run_date"] == day], members[day]
        assert [row["urgency"] for row in rows] == list(range(1, len(rows) + 1))
        assert {row["problem_id"] for row in rows if row["state"] != "closed"} == now.keys()
        for row in rows:
            key, last = row["problem_id"], last_rows.get(row["problem_id"])
            devices = {doc_id for doc_id, _ in now.get(key, ())}
            assert row["devices"] == len(devices)
            assert not devices or row["paths"] == sorted({path for _, path in now[key]})
            assert (row["state"] == "opened") == (row["opened"] == day)
            assert row["title"].endswith(".")
            if before is not None:
                earlier = {doc_id for doc_id, _ in before.get(key, ())}
                assert row["joined"] == len(devices - earlier)
                assert row["recovered"] == len(earlier - devices)
                assert (row["state"] in ("ongoing", "closed")) == bool(earlier)
            if last:
                assert (row["opened"], row["cause"]) == (last["opened"], last["cause"])
                assert row["reopenings"] == last["reopenings"] + (row["state"] == "reopened")
            last_rows[key] = row
        assert {row["problem_id"] for row in rows} >= (before or {}).keys()
        before = now
    return problems


def problems_now(fleet):
    with pipeline.open_report("report") as db:
        return assert_problems_hold(db, fleet)


@pytest.mark.parametrize("seed", range(int(os.environ.get("HISTORIES", 8))))
@pytest.mark.sample(2)
def test_the_history(cli, run, caplog, monkeypatch, seed):
    if seed % 2:
        in_small_partitions(monkeypatch, rows=50)
    fleet = Fleet(seed, run, cli)
    days = sorted(fleet.truth)
    events = [*days, *fleet.rng.choices(days, k=3), *["prune"] * ((seed + 1) % 3)]
    # Mostly in order, as nights come, so that a prune leaves dates to follow it.
    events.sort(
        key=lambda event: fleet.rng.uniform(0, 5) + (days.index(event) if event in days else 4)
    )
    for event in events:
        if event == "prune" and not fleet.nights:
            continue
        if event == "prune":
            until_then = problems_now(fleet)
            is_stored = fleet.prune()
            kept_problems = [row for row in until_then if row["run_date"] > fleet.pruned]
            assert problems_now(fleet) == kept_problems
            changes = query("FROM drift_changes")
            is_stored = fleet.upset_the_first_kept_date()
            assert problems_now(fleet) == kept_problems
            assert query("FROM drift_changes") == changes
        else:
            is_stored = fleet.publish(event)
        if fleet.rng.random() < 0.4:
            caplog.clear()
            with pipeline.open_report("report") as db:
                assert_views_are_the_models(db, fleet)
            assert not (is_stored and caplog.messages)

    with duckdb.connect() as stock:
        stock.execute(cli("views", "report").out)
        assert_views_are_the_models(stock, fleet)
        problems = assert_problems_hold(stock, fleet)
    kept = [day for day in sorted(fleet.nights) if day > fleet.pruned]
    states = len(kept) + len(fleet.alone) + (fleet.pruned > date.min)
    assert len(stored_states()) == states

    if fleet.pruned == date.min:
        shutil.rmtree("report/_history")
        assert cli("refresh", "report").code == 0
        assert problems_now(fleet) == problems

    model = Model(fleet.nights, fleet.secrets)
    for day in all_if_thorough(kept, else_every=2):
        outcome = cli("summary", "report", "--run-date", day, "--format", "json")
        assert outcome.err == ""
        counts = Counter(change for date_, _, _, change in model.changes() if date_ == day)
        assert [outcome.json[change] for change in CHANGES] == [counts[name] for name in CHANGES]

        then = Model({date_: night for date_, night in fleet.nights.items() if date_ <= day})
        doc_id = min(then.open_drift())[0]
        shown = cli("show", "report", doc_id, "--run-date", day, "--json").json
        assert {(row["path"], row["since"]) for row in shown["deviations"]} == {
            (path, str(since)) for id_, path, since, *_ in then.open_drift() if id_ == doc_id
        }
        assert {(row["path"], row["closed"]) for row in shown["episodes"]} == {
            (path, str(closed))
            for id_, path, _, closed, _ in then.episodes()
            if id_ == doc_id and closed and closed > fleet.pruned
        }
