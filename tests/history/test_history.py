"""The history views, `summary` and `show` against a plain model, over seeded nights."""

import json
import random
from collections import Counter
from datetime import date, timedelta
from decimal import Decimal

import pyarrow.parquet as pq
import pytest

import pipeline
from tests.history.model import Model
from tests.support import ROOT, write_lines

FIRST_RELEASE = next((ROOT / "tests/reports/format-1").iterdir())
TOLERANT = {"tolerances": [{"field": "/a", "tolerance_abs": 0.2}]}
OLD_RULES = [
    TOLERANT,
    TOLERANT,
    {"default_tolerance_ratio": 0.5},
    {"ignore_fields": ["/b"]},
    {"allow_unexpected": True},
]
POLICIES = [
    TOLERANT | {"waivers": [{"fields": ["/a"], "until": "2026-02-10", "reason": "r"}]},
    TOLERANT | {"secret_fields": ["/b"]},
    {"expect": [{"field": "/a", "max": 4.2}]},
    {"expect": [{"field": "/a", "max": 4.2}], "ignore_fields": ["/c"]},
]


def as_first_released(report):
    """Takes from a date all that the first release did not write."""
    for file in report.folder.glob("*/*.parquet"):
        columns = pq.read_schema(next((FIRST_RELEASE / file.parent.name).iterdir())).names
        pq.write_table(pq.read_table(file, columns=columns, partitioning=None), file)
    first = json.loads((FIRST_RELEASE / "manifest.json").read_text())
    manifest = {name: report.manifest[name] for name in first} | {"tool_version": "0.1.0"}
    manifest["counts"] = {name: report.counts[name] for name in first["counts"]}
    (report.folder / "manifest.json").write_text(json.dumps(manifest))


def device(rng):
    def side(values):
        return {path: rng.choice(values) for path in "abc" if rng.random() < 0.9}

    target = side([4, 4, 4.0, 5]) if rng.random() < 0.95 else {}
    return {"target": target, "observed": side([4, 4, 4.2, 5]), "site": rng.choice("AAAAAAB")}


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


@pytest.fixture(params=range(8))
def nights(request, run):
    """Runs them in any order, some twice. Returns what each device really was on each date."""
    rng, truth, rules_of = random.Random(request.param), {}, {}
    devices, day, rules = {f"d{n}": device(rng) for n in range(25)}, date(2026, 2, 1), TOLERANT
    for _ in range(6):
        day += timedelta(rng.choice([1, 1, 1, 2, 15, 29]))
        devices = {
            doc_id: device(rng) if rng.random() < 0.4 else one for doc_id, one in devices.items()
        }
        rules = rng.choice(OLD_RULES + POLICIES) if rng.random() < 0.5 else rules
        truth[day], rules_of[day] = devices, rules
    for day in [rng.choice(list(truth)), *rng.sample(list(truth), len(truth))]:
        report = run_night(run, rng, day, truth[day], rules_of[day])
        if rules_of[day] in OLD_RULES and rng.random() < 0.4:
            as_first_released(report)
    return truth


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


def test_the_history(cli, nights):
    with pipeline.open_report("report") as db:
        model = Model(db)

        def rows(query):
            return Counter(db.execute(query).fetchall())

        changes = Counter(model.changes())
        assert rows("SELECT run_date, doc_id, path, change FROM drift_changes") == changes
        assert rows("SELECT doc_id, path, opened, closed, runs FROM episodes") == Counter(
            model.episodes()
        )
        assert rows("SELECT doc_id, path, since, runs, last_seen FROM open_drift") == Counter(
            model.open_drift()
        )
        causes = rows("SELECT run_date, last_seen, doc_id, path, change, cause FROM drift_changes")
        findings = db.sql("FROM findings ORDER BY run_date, urgency").to_arrow_table().to_pylist()

    for day, last, doc_id, path, change, cause in causes:
        both = [model.leaves[one, doc_id].get(path) for one in (day, last)]
        is_plain = all(row and "***" not in row.values() for row in both)
        is_real = all(model.documents.get((one, doc_id), {}).get("presence") for one in (day, last))
        if change not in ("new", "fixed"):
            assert cause is None
        elif is_real and (cause or is_plain):
            assert cause == true_cause(nights[day][doc_id], nights[last][doc_id], path, change)

    # The newest date's secrets are masked in older ones, which the views do not do.
    is_masked = "***" in str(
        [rows for (day, _), rows in model.leaves.items() if day == model.dates[-1]]
    )
    for day in model.dates[-1:] if is_masked else model.dates[1::2]:
        summary = cli("summary", "report", "--run-date", day, "--format", "json").json
        counts = Counter(change for one, _, _, change in changes if one == day)
        assert {change: summary[change] for change in counts} == counts
        expected = [row | {"run_date": str(day)} for row in findings if row["run_date"] == day]
        assert summary["findings"] == expected

    doc_id = next(model.open_drift())[0]
    shown = cli("show", "report", doc_id, "--json").json
    assert {(one["path"], one["since"]) for one in shown["deviations"]} == {
        (path, str(since)) for one, path, since, *_ in model.open_drift() if one == doc_id
    }
