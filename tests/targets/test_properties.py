"""Layers and peers against their plain models. `make fuzz` runs these for minutes."""

import tempfile
from fractions import Fraction
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import pipeline
from tests import reference
from tests.engine import strategies
from tests.engine.strategies import drift, respell
from tests.engine.test_properties import plain_json
from tests.reference import layers, peers
from tests.reference.values import Number
from tests.support import Report, lines, write

pytestmark = pytest.mark.without_history

SURE = {"sure": "there"}
UNRELATED = ("waivers", "secret_fields")
"""They act on finished rows, and have tests of their own here."""
POLICY = {name: one for name, one in strategies.POLICY.items() if name not in UNRELATED}
ARRAYS = st.lists(
    st.builds(dict.__or__, strategies.namings, st.fixed_dictionaries({"merge": st.booleans()})),
    max_size=4,
)
randoms = st.randoms(use_true_random=True)


def run_job(folder, rules, devices, **settings):
    records = (plain_json(one) for one in devices)
    job = pipeline.Job(
        observed=write(f"{folder}/observed.jsonl", lines(records)),
        layout=pipeline.Layout(
            observed_at="/state", labels={"model": "/model"}, **settings.pop("layout", {})
        ),
        rules=write(f"{folder}/rules.json", plain_json(rules)),
        out=Path(folder, "out"),
        run_date=reference.RUN_DATE,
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
            target, layer_of = layers.target_of(chosen | {"target": own.get(doc_id, {})}, rules)
            rows = reference.compare({"target": target, "observed": observed}, rules)
            expected[doc_id] = {
                path: row
                | {"target_source": None if row["target_value"] is None else layer_of[path]}
                for path, row in rows.items()
            }
        reference.assert_agrees(report.leaves(), expected)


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
    st.fixed_dictionaries({}, optional=POLICY),
    st.sampled_from(["51%", "60%", "80%", "100%"]),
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
    for model, group in groups.items():
        values = {doc_id: peers.values_of(state, rules) for doc_id, state in group.items()}
        agreed = peers.agreements(list(values.values()), Fraction(share[:-1]) / 100, rules)
        rows |= {doc_id: peers.rows_of(one, agreed, rules) for doc_id, one in values.items()}
        paths = peers.peer_paths(agreed, rules).items()
        table += [(model, path, len(group), *row) for path, row in paths]
    with tempfile.TemporaryDirectory() as folder:
        report = run_job(
            folder, rules, rng.sample(devices, len(devices)), peers_by="model", agreement=share
        )
        columns = "labels.model, path, devices, agreed, target_value, agreeing, distinct_values"
        assert set(report.rows("peer_paths", columns)) == set(table)
        reference.assert_agrees(report.leaves(), rows)
