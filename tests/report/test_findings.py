"""`findings` names the label of a planted cause, and none where chance is at work."""

import random

import pytest

import pipeline
from tests.support import pair

LABELS = {name: f"/{name}" for name in ("site", "model", "rack", "serial")}


def planted(seed, size):
    """A fault of one site, one of one model, and some of no cause, beside hundreds of racks."""
    rng = random.Random(seed)
    site, model = rng.choice("ABCDE"), rng.choice("xy")
    for number in range(size):
        labels = {"site": rng.choice("ABCDE"), "model": rng.choice("xy")}
        labels |= {"rack": f"r{rng.randrange(300)}", "serial": number}
        chances = {
            "by_site": 0.6 if labels["site"] == site else 0.01,
            "by_model": 0.15 if labels["model"] == model else 0,
            **{
                f"noise{n}": chance
                for n, chance in enumerate([0.001, 0.002, 0.004, 0.02, 0.3, 1] * 3)
            },
        }
        observed = {path: int(rng.random() < chance) for path, chance in chances.items()}
        yield pair(number, dict.fromkeys(chances, 0), observed, **labels), site, model


def findings(columns, order="ALL"):
    with pipeline.open_report("report") as db:
        return db.execute(f"SELECT {columns} FROM findings ORDER BY {order}").fetchall()


@pytest.mark.parametrize(("seed", "size"), [(1, 400), (2, 1000), (3, 2000), (4, 2000), (5, 5000)])
def test_planted_causes_are_named_and_no_others(run, seed, size):
    records, (site, *_), (model, *_) = zip(*planted(seed, size), strict=True)
    run(records, labels=LABELS)
    explained = [row for row in findings("path, label, value") if row[1]]
    assert explained == [("/by_model", "model", model), ("/by_site", "site", site)]


def test_the_groups_and_their_counts(run):
    values = ["old"] * 12 + ["a", "b", "b"] + ["good"] * 25

    def night(values):
        return [
            pair(n, {"v": "good", "k": "x"}, {"v": v, "k": "x" if n else "y"}, site="AB"[n > 12])
            for n, v in enumerate(values)
        ]

    rules = {"secret_fields": ["/k"], "minor_fields": ["/k"]}
    run(night(["old", *["good"] * 39]), labels={"site": "/site"}, rules=rules)
    run(night(values), labels={"site": "/site"}, rules=rules, day=2)
    columns = "path, observed_value, documents, new_documents, severity, value"
    columns += ", with_label, others_with_label"
    assert findings(columns, "run_date DESC, urgency")[:3] == [
        ("/v", "old", 12, 11, "major", "A", 12, 1),
        ("/v", None, 3, 3, "major", None, None, None),
        ("/k", None, 1, 0, "minor", None, None, None),
    ]


def test_neither_a_mass_fault_nor_a_lone_extreme_one_is_buried(run):
    target = {f"{kind}{n}": 10 for kind in ("critical", "noise") for n in range(10)} | {
        "mass": 10,
        "lone": 10,
    }
    records = [
        pair(
            n,
            target,
            target
            | {"mass": 11.5}
            | {key: 11.5 for key in target if key.startswith("noise") and n < 20},
        )
        for n in range(50)
    ]
    records[0]["observed"] |= {f"critical{n}": 11.5 for n in range(10)}
    records[1]["observed"]["lone"] = 40
    run(
        records,
        rules={
            "tolerances": [{"field": "/*", "tolerance_abs": 1}],
            "critical_fields": ["^/critical"],
        },
    )
    first = findings("path, severity", "urgency")[:5]
    assert [severity for _, severity in first[:3]] == ["critical"] * 3
    assert [path for path, _ in first[3:]] == ["/mass", "/lone"]
