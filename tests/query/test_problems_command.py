"""`problems`, `--top` and `check --grace`, also where they meet `--where`, secrets and silence."""

import csv
import io

import pytest

from tests.secrets.test_secrets import everything_in
from tests.support import fleet, pair, write_lines

LABELS = {"site": "/site"}
LATEST = ("--run-date", "latest")


def pumps(target, faults):
    """Oslo has the even ones. They all have 2.4 but for their faults."""
    fine = {"fw": "2.4", "mode": "auto"}
    return [
        pair(f"p{n}", fine | target, fine | faults.get(n, {}), site=["Oslo", "Lyon"][n % 2])
        for n in range(6)
    ]


@pytest.fixture
def _nights(once, run):
    """The target moves on the 2nd, p0 and p1 follow, and p2 goes to manual. Then Oslo follows."""
    followed, manual = {"fw": "2.5"}, {"mode": "=off"}
    settings = {"labels": LABELS, "rules": {"critical_fields": ["/fw"]}}
    nights = {
        1: pumps({}, {}),
        2: pumps(followed, {0: followed, 1: followed, 2: manual}),
        4: pumps(followed, dict.fromkeys((0, 1, 4), followed) | {2: followed | manual}),
    }
    once(lambda: [run(records, day=day, **settings) for day, records in nights.items()])


@pytest.mark.usefixtures("_nights")
def test_the_list_is_the_views_rows_and_an_id_hands_over_its_deviations(cli):
    rows = cli("problems", "report", "--format", "json").json
    view = "FROM problems WHERE run_date = '2026-03-04' ORDER BY urgency"
    assert rows == cli("query", "report", view, "--format", "json").json
    assert rows == cli("summary", "report", "--format", "json").json["problems"]
    rollout, fault = (row["problem_id"] for row in rows)
    assert cli("problems", "report", rollout).out.splitlines()[2:] == [
        f'p{n}      /fw   2.5     2.4       2026-03-02  2026-03-04  {{"site":"Lyon"}}'
        for n in (3, 5)
    ]
    (row,) = csv.DictReader(io.StringIO(cli("problems", "report", fault, "--format", "csv").out))
    assert [row[name] for name in ("doc_id", "observed_value", "since", "cause")] == [
        *("p2", "'=off", "2026-03-02", "device")
    ]
    for unknown in (["P000000-0000"], ["' OR true --"], [fault, "--run-date", "2026-03-01"]):
        outcome = cli("problems", "report", *unknown)
        assert (outcome.code, "no problem has the id" in outcome.err) == (2, True)


@pytest.mark.usefixtures("_nights")
def test_where_counts_only_its_devices(cli):
    def rows(site, *more):
        return cli("problems", "report", *more, "--where", f"site={site}", "--format", "json").json

    (lyon,) = rows("Lyon")
    assert lyon["title"].endswith("1 of 3 devices have followed.")
    _, oslo = rows("Oslo")
    assert [oslo[name] for name in ("state", "devices", "recovered")] == ["ongoing", 0, 2]
    assert oslo["title"].endswith("3 of 3 devices have followed.")
    assert rows("Oslo", lyon["problem_id"]) == []


@pytest.mark.usefixtures("_nights")
def test_top(cli):
    assert "And 1 more problem," in cli("summary", "report", "--top", 1).out
    found = cli("summary", "report", "--top", 0, "--format", "json").json
    assert (found["problems"], found["open_problems"]) == ([], 2)
    cli("html", "report", "--top", 1, "--out", "page.html")
    assert "Left out: 1 more." in everything_in("page.html")


@pytest.mark.usefixtures("_nights")
@pytest.mark.parametrize(
    ("flags", "count"),
    [
        ([*LATEST, "--grace", 0], 3),
        ([*LATEST, "--grace", 2], 3),
        ([*LATEST, "--grace", 3], 1),
        ([*LATEST, "--grace", 3, "--where", "site=Lyon"], 0),
        (["--run-date", "2026-03-02", "--grace", 1], 1),
        (["--run-date", "2026-03-02", "--grace", 1, "--severity", "critical"], 0),
        (["--run-date", "2026-03-02", "--grace", 1, "--severity", "major"], 1),
    ],
)
def test_grace(cli, flags, count):
    outcome = cli("check", "report", *flags, "--json")
    assert (outcome.json["limits"][0]["count"], outcome.code) == (count, 3 if count else 0)


def test_grace_covers_no_silent_device(cli, run):
    for day, heard in enumerate(["ab", "ab", "a"], start=1):
        targets = write_lines("t.jsonl", ({"doc_id": one, "fw": min(day, 2)} for one in "ab"))
        observed = write_lines("o.jsonl", ({"doc_id": one, "fw": 1} for one in heard))
        run(target=targets, observed=observed, day=day)
    outcome = cli("check", "report", *LATEST, "--grace", 9)
    assert "1 of 2 devices do not conform" in outcome.out
    assert "1 more within the grace period" in outcome.out


def test_under_only_deviations_they_say_that_a_moved_target_may_go_unseen(cli, run):
    run(pumps({}, {}), only_deviations=True)
    run(pumps({"fw": "2.5"}, {}), day=2)
    assert cli("prune", "report", "--keep-days", 0).code == 0
    assert "a moved target cannot always be seen" in cli("summary", "report").out
    gate = cli("check", "report", *LATEST, "--grace", 5)
    assert (gate.code, "a moved target cannot always be seen" in gate.err) == (3, True)


def test_a_later_secret_is_masked_in_older_dates_and_the_id_stays(cli, run):
    def devices(key):
        return [pair("a", {"psk": key, "pins": ["S3CR-1"]}, {"psk": "S3CR-0", "pins": []})]

    rules = {"arrays": [{"field": "/pins", "unordered": True}]}
    run(devices("S3CR-0"), rules=rules)
    run(devices("S3CR-2"), rules=rules, day=2)
    older = ("--run-date", "2026-03-02", "--format", "json")
    ids = [row["problem_id"] for row in cli("problems", "report", *older).json]
    run(devices("S3CR-2"), rules=rules | {"secret_fields": ["/psk", "/pins"]}, day=3)
    said = [cli("problems", "report", *more, *older).out for more in ([], *zip(ids, strict=True))]
    assert "S3CR" not in "".join(said)
    assert [one in said[0] for one in ids] == [True, True]
    assert cli("prune", "report", "--keep-days", 0).code == 0
    assert "S3CR" not in everything_in("report")


def test_each_severity_and_each_waiver_is_counted_as_what_it_is(cli, run):
    def waiver(until, *ids):
        return {"ids": list(ids), "until": until, "reason": "known"}

    rules = {"minor_fields": ["/v0"], "waivers": [waiver("2026-03-03", "d1", "d2")]}
    override = {"critical_fields": ["/v0"], "waivers": [waiver("2026-03-05", "d0")]}
    rules["overrides"] = [{"when": {"site": "core"}} | override]
    records = [one | {"site": "edge" if n % 4 else "core"} for n, one in enumerate(fleet(9, 2))]
    run(records, rules=rules, labels=LABELS)
    summary = cli("summary", "report").out
    assert "[2 critical, 4 minor, new] 6 devices have 2 at /v0" in summary
    assert "A waiver of 2 leaves ends on 2026-03-03: known" in summary
    assert "A waiver of 1 leaf ends on 2026-03-05: known" in summary
