"""Layers and peers against their plain models. `make fuzz` runs these for minutes."""

import tempfile
from fractions import Fraction
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

import pipeline
from tests import reference
from tests.engine import strategies
from tests.engine.strategies import drift, respell
from tests.engine.test_properties import plain_json
from tests.reference import layers, peers
from tests.reference.values import ABSENT, Number
from tests.support import Report, lines, query, write

SURE = {"sure": "there"}
UNRELATED = ("waivers", "secret_fields")
"""They act on finished rows, and have tests of their own here."""
POLICY = {name: one for name, one in strategies.POLICY.items() if name not in UNRELATED}
POLICY["rewrites"] = st.lists(
    strategies.rewrites(strategies.REWRITES) | strategies.safe_key_rewrites, max_size=3
)
ARRAYS = st.lists(
    st.builds(dict.__or__, strategies.namings, st.fixed_dictionaries({"merge": st.booleans()})),
    max_size=4,
)
shares = st.sampled_from(["51%", "60%", "80%", "100%"])
randoms = st.randoms(use_true_random=True)


def run_job(folder, rules, devices, day=1, **settings):
    records = (plain_json(one) for one in devices)
    job = pipeline.Job(
        observed=write(f"{folder}/observed.jsonl", lines(records)),
        layout=pipeline.Layout(
            observed_at="/state", labels={"model": "/model"}, **settings.pop("layout", {})
        ),
        rules=write(f"{folder}/rules.json", plain_json(rules)),
        out=Path(folder, "out"),
        run_date=reference.RUN_DATE.replace(day=day),
        **settings,
    )
    report = Report(pipeline.run(job).report)
    assert report.rejects() == []
    return report


@given(
    strategies.documents,
    st.fixed_dictionaries(
        {"arrays": ARRAYS},
        optional={k: v for k, v in POLICY.items() if k not in ("arrays", "json_strings")},
    ),
    randoms,
)
def test_layers(base, rules, rng):
    def patch():
        return {key: drift(value, rng) for key, value in base.items() if rng.random() < 0.7}

    files = {"base": base | SURE, "model/p1": patch(), "model/p2": patch()}
    files |= {f"host/{number}": patch() for number in range(0, 8, 2)}
    own = {str(number): patch() for number in rng.sample(range(8), rng.choice([0, 3]))}
    devices = [
        {"doc_id": str(number), "model": f"p{number % 3}", "state": patch()} for number in range(8)
    ]
    with tempfile.TemporaryDirectory() as folder:
        for name, document in files.items():
            write(f"{folder}/{name}.json", strategies.write(document, rng))
        feed = [plain_json({"doc_id": doc_id, "want": target}) for doc_id, target in own.items()]
        report = run_job(
            folder,
            rules,
            devices,
            layers=[f"{folder}/{name}.json" for name in ("base", "model/{model}", "host/{id}")],
            **(
                {
                    "target": write(f"{folder}/own.jsonl", lines(feed)),
                    "layout": {"target_at": "/want"},
                }
                if own
                else {}
            ),
        )
        expected = {}
        for doc_id, model, observed in map(dict.values, devices):
            names = [name for name in ("base", f"model/{model}", f"host/{doc_id}") if name in files]
            chosen = {f"{folder}/{name}.json": files[name] for name in names}
            chosen["target"] = own.get(doc_id, {})
            target, layer_of, removed = layers.target_of(chosen, rules)
            rows = reference.compare({"target": target, "observed": observed}, rules, None, removed)
            expected[doc_id] = {
                path: row
                | {"target_source": None if row["target_value"] is None else layer_of[path]}
                for path, row in rows.items()
            }
        reference.assert_agrees(report.leaves(), expected)


def without_order(rules):
    return rules | {"arrays": [one for one in rules.get("arrays", []) if not one.get("ordered")]}


def near(value, rng):
    """The same shape, with readings that scatter."""
    if isinstance(value, dict):
        return {key: near(one, rng) for key, one in value.items()}
    if isinstance(value, list):
        return [near(one, rng) for one in value]
    readings = ["4", "4.0", "4.1", "4.2", "3.9", "3.8", "4.2000000000000001", "4.1999999999999999"]
    return Number(rng.choice(readings)) if isinstance(value, Number) else value


@given(
    strategies.documents,
    st.fixed_dictionaries({}, optional=POLICY).map(without_order),
    shares,
    randoms,
)
def test_peers(usual, rules, share, rng):
    kinds = [
        lambda: usual,
        lambda: near(usual, rng),
        lambda: respell(usual, rng, 0.5),
        lambda: drift(usual, rng),
    ]
    groups = {}
    for model, size in {"p1": 5, "p2": rng.randint(6, 12), "p3": 10}.items():
        weights = [rng.random() ** 3 for _ in kinds]
        documents = (kind() | SURE for kind in rng.choices(kinds, weights, k=size))
        groups[model] = {f"{model}-{number}": one for number, one in enumerate(documents)}
    devices = [
        {"doc_id": doc_id, "model": model, "state": state}
        for model, group in groups.items()
        for doc_id, state in group.items()
    ]
    rows, table = {}, []
    for model, documents in groups.items():
        group, voters = peers.Group(Fraction(share[:-1]) / 100), peers.without_stubs(documents)
        rows |= group.night(1, documents, rules)
        paths = peers.peer_paths(group.targets, rules).items()
        table += [(model, path, len(voters), *row) for path, row in paths]
    with tempfile.TemporaryDirectory() as folder:
        report = run_job(
            folder, rules, rng.sample(devices, len(devices)), peers_by="model", agreement=share
        )
        columns = "labels.model, path, devices, agreed, target_value, agreeing, distinct_values"
        assert set(report.rows("peer_paths", columns)) == set(table)
        reference.assert_agrees(report.leaves(), rows)


SETTINGS = {
    "tls": [True, False, None, "on"],
    "bar": [Number(text) for text in ("4", "4.0", "4.1", "5", "9")],
    "mode": ["auto", "Auto", "eco", "4"],
    "ntp": [{"host": "a"}, {"host": "b"}, {"host": "a", "port": Number("1")}],
    "disks": [["a", "b"], ["a"], ["b", "a", "c"]],
    "serial": list("abcdefghijklmnop"),
}
CONTAINERS = ("/ntp", "/disks")
"""`peer_paths` lists them by their content."""
LOOSE = {
    "tolerances": [{"field": "/bar", "tolerance_abs": Number("0.2")}],
    "case_insensitive_strings": True,
}


def change(states, rng):
    """A change comes to some devices. Often it is one that a device has already, and so spreads."""
    name, model = rng.choice(list(SETTINGS)), rng.choice(list(states.values()))
    value = rng.choice([*SETTINGS[name], ABSENT] if rng.random() < 0.5 else [model[name]])
    share = rng.choice([0.1, 0.1, 0.3, 0.5, 0.85, 1])
    for state in states.values():
        if rng.random() < share:
            state[name] = rng.choice(SETTINGS[name]) if rng.random() < 0.05 else value


def export_of(states, rng):
    """A whole group may be missed, or one device. One that is unreachable gives a stub."""
    chance, stubs = rng.choice([0, 1, 1, 1, 0.9, 0.9]), 0.9 if rng.random() < 0.05 else 0.05
    return {
        doc_id: {"unreachable": True}
        if rng.random() < stubs
        else {name: value for name, value in state.items() if value is not ABSENT} | SURE
        for doc_id, state in states.items()
        if rng.random() < chance
    }


def accepting(group, rng):
    """A waiver for what one device has at a path, for it alone or for all of its group."""
    disputes = [(doc_id, *one) for doc_id, own in group.disputed.items() for one in own.items()]
    for doc_id, path, (value, _) in rng.sample(disputes, min(len(disputes), 2)):
        pin = {"absent": [path]} if value is ABSENT else {"observed": {path: value}}
        ids = rng.choice([[doc_id], list(group.disputed), list(group.disputed)])
        yield (
            pin | {"ids": ids, "reason": "accepted"} | rng.choice([{}, {}, {"until": "2027-01-01"}])
        )


@given(st.sampled_from([{}, LOOSE]), shares, randoms)
def test_peers_over_several_nights(rules, share, rng):
    fleet, groups, waivers, open_drift = {}, {}, [], {}
    for number, size in enumerate([1, 2, 3, 4, 5, 5, 6, 8, 10, 10, 12, 20]):
        model, usual = f"m{number}", {name: rng.choice(some) for name, some in SETTINGS.items()}
        groups[model] = peers.Group(Fraction(share[:-1]) / 100)
        fleet[model] = {
            f"{model}-{n}": usual | {"serial": rng.choice(SETTINGS["serial"])} for n in range(size)
        }
    with tempfile.TemporaryDirectory() as folder:
        for day in range(1, 6):
            devices, rows, held, moved = [], {}, set(), set()
            tonight = rules | {"waivers": list(waivers)}
            for model, group in groups.items():
                for _ in range(rng.randrange(4)):
                    change(fleet[model], rng)
                export = export_of(fleet[model], rng)
                devices += [{"doc_id": k, "model": model, "state": v} for k, v in export.items()]
                if judged := group.night(day, export, tonight):
                    rows |= judged
                    targets = [one for one in group.targets.items() if one[0] not in CONTAINERS]
                    held |= {(model, at, one.held_since) for at, one in targets if one.held_since}
                    moved |= {(model, at) for at, one in targets if one.has_moved}
                waivers += accepting(group, rng) if rng.random() < 0.4 else []

            report = run_job(folder, tonight, devices, day, peers_by="model", agreement=share)
            compared = {
                one for (one,) in report.rows("documents", "doc_id", "presence = 'compared'")
            }
            assert compared == rows.keys()
            reference.assert_agrees([one for one in report.leaves() if one["doc_id"] in rows], rows)
            models = {doc_id.partition("-")[0] for doc_id in rows}
            found = report.rows("peer_paths", "labels.model, path, day(held_since), change")
            found = [one for one in found if one[0] in models and one[1] not in CONTAINERS]
            assert {one[:3] for one in found if one[2]} == held
            assert {one[:2] for one in found if one[3] == "moved"} == moved
            for doc_id, own in rows.items():
                before = open_drift.get(doc_id, {})
                open_drift[doc_id] = {at: before.get(at, day) for at in own if own[at]["deviates"]}
            assert query(
                "SELECT doc_id, path, day(since) FROM open_drift", f"{folder}/out"
            ) == sorted((doc_id, *one) for doc_id, own in open_drift.items() for one in own.items())
