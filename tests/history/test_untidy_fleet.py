"""Six incidents among strays and noise: each is one problem, which the summary lists."""

import random
from collections import Counter

import pytest

from tests.support import pair, query

DEVICES, NIGHTS = 1200, range(1, 7)
SETTINGS = [f"s{number}" for number in range(10)]
RULES = {"default_tolerance_ratio": 0.02, "tolerances": [{"field": "/bar", "tolerance_abs": 0.2}]}
TARGET = {
    "firmware": "2.0",
    "bar": 4.0,
    "flow": 180.5,
    **{f"cfg/{name}": 1 for name in SETTINGS},
    "disk/model": "A",
    "disk/firmware": "z0",
    "disk/gb": 480,
    **{f"memory/{slot}/{name}": 16 for slot in ("a2", "a3") for name in ("gb", "mhz", "rank")},
}


def plant(rng):
    """Returns the strays and the incidents. A change is a night, a device and its new values."""
    free = rng.sample(range(DEVICES), DEVICES)

    def on(count, night, values):
        return [(night, free.pop(), values() if callable(values) else values) for _ in range(count)]

    eight = {f"cfg/{name}": 0 for name in rng.sample(SETTINGS, 8)}
    incidents = {
        "module": on(1, 2, {path: None for path in TARGET if "/a3/" in path}),
        "push": on(200, 3, eight) + on(50, 4, eight),
        "pump": on(1, 3, {"bar": 9.4}),
        "firmware": on(100, 4, {"firmware": "1.9"}),
        "disk": on(1, 5, {"disk/model": "B", "disk/firmware": "z9", "disk/gb": 960}),
        "random": on(400, 5, lambda: {"extra": rng.randint(1, 40)}),
    }
    strays = []
    for night in NIGHTS:
        strays += on(10, night, lambda: {f"cfg/{rng.choice(SETTINGS)}": 0})
        strays += on(2, night, {"disk/firmware": f"z{night}"})
    return strays, incidents


def nested(values):
    document = {}
    for path, value in values.items():
        *parents, name = path.split("/")
        if value is not None:
            inner = document
            for parent in parents:
                inner = inner.setdefault(parent, {})
            inner[name] = value
    return document


def records(night, changes, rng):
    changed = {device: values for first, device, values in changes if first <= night}
    for device in range(DEVICES):
        noise = {"bar": round(rng.gauss(4, 0.08), 2), "flow": round(rng.gauss(180.5, 1.4), 1)}
        yield pair(f"d{device}", nested(TARGET), nested(TARGET | noise | changed.get(device, {})))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.sample(1)
def test_each_incident_is_one_problem_that_is_listed_when_it_is_new(cli, run, seed):
    rng, listed = random.Random(seed), {}
    strays, incidents = plant(rng)
    changes = strays + [change for its in incidents.values() for change in its]
    for night in NIGHTS:
        run(records(night, changes, rng), rules=RULES, day=night)
        problems = cli("summary", "report", "--format", "json").json["problems"]
        listed[night] = {problem["problem_id"]: problem for problem in problems}
    rows = query("SELECT doc_id, path, problem_id FROM open_drift")
    problem_of = {(doc_id, path): problem_id for doc_id, path, problem_id in rows}
    sizes = Counter(problem_of.values())

    for name, its in incidents.items():
        found = [problem_of[f"d{n}", f"/{path}"] for _, n, values in its for path in values]
        assert len(set(found)) == 1, name
        assert len(found) >= 0.95 * sizes[found[0]], name
        assert listed[its[0][0]][found[0]]["state"] == "opened", name
        assert name == "disk" or found[0] in listed[NIGHTS[-1]], name
    assert len(sizes) <= 30
