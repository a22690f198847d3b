"""A fortnight of 600 switches in 30 sites gives five tickets, in whatever order it is run."""

import json
import random
import re
import runpy
from datetime import date

import pytest

import pipeline
from pipeline.report.format import today
from tests.support import ROOT, pair, write_lines

DAYS = range(1, 15)
SETTINGS = [f"/qos/q{number}" for number in range(8)]
rng = random.Random(22)
SITES = [f"site-{number:02}" for number in rng.sample(range(30), 5)]
FOLLOWS_ON = [rng.choice([3, 3, 3, 4, 5, 6, 7, 8, 9, 10]) for _ in range(600)]
CHANGED = {5: SITES[:1], 6: SITES[:3], 7: SITES, 8: SITES, 9: SITES, 10: SITES[2:], 11: SITES[2:]}
LINK_IS_DOWN = (2, 4, 5, 9, 13)


def switch(number, day):
    site = f"site-{number % 30:02}"
    old = ["2.3.0", "2.4.1"][number % 2]
    target = {"firmware": "2.5.0" if day >= 3 else old, "link": "up", "ntp": "a"}
    target |= {"qos": {f"q{n}": n for n in range(8)}, "psu": {f"p{n}": "old" for n in range(9)}}
    observed = target | {"firmware": "2.5.0" if day >= FOLLOWS_ON[number] else old}
    if site in CHANGED.get(day, ()):
        observed["qos"] = {f"q{n}": n if number % 97 == n else 99 for n in range(8)}
    if number == 100 and day in LINK_IS_DOWN:
        observed["link"] = f"down for {day} s"
    if number == 200 and day >= 6:
        observed["psu"] = {f"p{n}": f"new{n}" for n in range(9)}
    if number == 300 and day >= 7:
        observed["ntp"] = "b"
        target["ntp"] = "b" if day >= 11 else "a"
    return pair(f"sw-{number}", target, observed, site=site, model="xy"[number % 7 % 2])


def run_nights(out, days):
    layout = pipeline.Layout(labels={"site": "/site", "model": "/model"})
    for day in days:
        inputs = write_lines(out.parent / "in.jsonl", (switch(n, day) for n in range(600)))
        pipeline.run(
            pipeline.Job(inputs=inputs, out=out, layout=layout, run_date=date(2026, 3, day))
        )
    return out


def problems_in(report):
    with pipeline.open_report(report) as db:
        return db.sql("FROM problems ORDER BY run_date, urgency").to_arrow_table().to_pylist()


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    return run_nights(tmp_path_factory.mktemp("fortnight") / "report", DAYS)


def test_five_problems_with_their_states_causes_and_labels(report):
    by_id = {}
    for row in problems_in(report):
        by_id.setdefault(row["problem_id"], {})[row["run_date"].day] = row
    marks = {"opened": "O", "ongoing": "-", "closed": "C", "reopened": "R", None: " "}

    def story(nights):
        last = nights[max(nights)]
        states = "".join(marks[nights.get(day, {}).get("state")] for day in DAYS)
        return last["paths"][0], states, last["cause"], last["ended_by"]

    assert sorted(map(story, by_id.values())) == [
        ("/firmware", "  O------C    ", "target", "device"),
        ("/link", " OCR-C  RC  RC", "device", "device"),
        ("/ntp", "      O---C   ", "device", "target"),
        ("/psu/p0", "     O--------", "device", None),
        ("/qos/q0", "    O------C  ", "device", "device"),
    ]
    for nights in by_id.values():
        for day, row in nights.items():
            is_the_change = row["paths"] == SETTINGS
            sites = sorted(CHANGED.get(day, SITES[2:])) if is_the_change else None
            assert (row["label"], row["label_values"]) == (sites and "site", sites)
            if row["cause"] == "target":
                followed = sum(day >= follows_on for follows_on in FOLLOWS_ON)
                assert row["title"] == (
                    "The target of /firmware moved to 2.5.0 on 03-03:"
                    f" {followed} of 600 devices have followed."
                )


def test_any_order_a_rerun_and_prune_give_the_same(cli, report, tmp_path):
    days = sorted(DAYS, key=lambda day: day + random.Random(day).uniform(0, 6))
    other = run_nights(tmp_path / "report", [*days, 12])
    assert days != sorted(days)
    assert problems_in(other) == problems_in(report)
    assert cli("prune", other, "--keep-days", (today() - date(2026, 3, 11)).days).code == 0
    run_nights(other, [12])
    assert problems_in(other) == [row for row in problems_in(report) if row["run_date"].day >= 11]


class Tracker:
    """A ticket system, which is all the state that the recipe has."""

    def __init__(self):
        self.tickets = {}

    def find(self, key):
        return key if key in self.tickets else None

    def create(self, key):
        self.tickets[key] = {}
        return key

    def update(self, ticket, **fields):
        self.tickets[ticket] |= fields


def test_the_recipe_opens_updates_and_closes_tickets(cli, report, tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/recipes.md").read_text(), re.DOTALL)
    (tmp_path / "recipe.py").write_text(code)
    sync, tracker = runpy.run_path(str(tmp_path / "recipe.py"))["sync"], Tracker()
    for day in DAYS:
        printed = cli("problems", report, "--run-date", f"2026-03-{day:02}", "--format", "json").out
        for _ in ("a first try", "a retry"):
            sync(json.loads(printed), tracker)
        rows = json.loads(printed)
        open_now = {row["problem_id"]: row["title"] for row in rows if row["devices"]}
        tickets = tracker.tickets.items()
        assert {key: one["title"] for key, one in tickets if one["is_open"]} == open_now
    assert len(tracker.tickets) == 5


def test_the_recipe_for_repairs_leaves_out_moved_targets(cli, report):
    section = (ROOT / "docs/recipes.md").read_text().partition("## How long does a fix take?")[2]
    query = re.search(r'report "(.*?)"\n', section, re.DOTALL)[1].replace("\\\n", "")
    paths = {row["path"] for row in cli("query", report, query, "--format", "json").json}
    assert paths == {"/link", *SETTINGS}


def test_the_summary_tells_a_rollout_and_a_moved_target_as_such(cli, report):
    rollout, edit = (cli("summary", report, "--run-date", f"2026-03-{d:02}").out for d in (3, 11))
    waiting = sum(follows_on > 3 for follows_on in FOLLOWS_ON)
    assert f"Of the drifting, {waiting} only lag behind a moved target." in rollout
    assert "1 fixed (1 only by moving the target)" in edit
    assert "repair" not in edit
