"""What the reshape leaves alone, what it refuses, and the table of what the rules did."""

import json
from datetime import date

import pyarrow as pa
import pytest

from pipeline.engine.batch_rules import BatchRules
from pipeline.engine.compare import compare
from pipeline.engine.reshape.batch import reshape
from pipeline.read.pairing.batch import FileRecords, SourceFile, to_batch
from pipeline.read.records.reader import Record
from pipeline.rules.book import Rulebook
from pipeline.rules.effects import OptionEntry, Outcome
from pipeline.rules.files import load_rules
from tests.support import nested_strings, pair

OPENS_ALL = {"json_strings": ["/*"]}


def batch_of(*pairs):
    records = [Record(None, target.encode(), observed.encode()) for target, observed in pairs]
    return to_batch([FileRecords(SourceFile("f", "f"), range(len(records)), records)])


def effects_of(batch, rules):
    (compared,) = compare(batch, Rulebook(load_rules(rules, ())), date(2026, 3, 1))
    return {(row.rule, row.outcome): row.count for row in compared.effects}


@pytest.mark.parametrize("number", ["1.50", "1E+2", "-0", "-0.0", "1e999", "NaN", "9" * 30])
def test_numbers_stay_as_written(number):
    side = f'{{"n": {number}, "p": "[{number}]"}}'
    reshaped = reshape(batch_of((side, side)), BatchRules.from_options(OPENS_ALL, pairs=1))
    assert reshaped.observed.to_pylist() == [f'{{"n":{number},"p":[{number}]}}'.encode()]


def test_a_deep_record_leaves_the_text_of_the_others_as_it_is():
    deep, plain = json.dumps({"p": nested_strings(60)}), '{"p":  1}'
    batch = batch_of((plain, plain), (deep, deep))
    reshaped = reshape(batch, BatchRules.from_options(OPENS_ALL, pairs=2))
    assert reshaped.observed.to_pylist() == [plain.encode(), b'{"p":%b%b}' % (b"[" * 60, b"]" * 60)]


def test_a_shared_target_is_reshaped_once():
    batch = batch_of(*[("{}", '{"p": [1]}')] * 3).drop_columns("target")
    shared = pa.DictionaryArray.from_arrays([0] * 3, pa.array([b'{"p": "[1]"}'], pa.large_binary()))
    effects = effects_of(batch.append_column("target", shared), OPENS_ALL)
    assert effects[OptionEntry("json_strings", "/*"), Outcome.APPLIED] == 1


def test_the_effects_count_every_pair_of_a_template():
    side = '{"s": [{"id": "a", "v": 1}, {"v": 2}]}'
    rules = {"arrays": [{"field": "/s", "key": "id"}], "ignore_fields": ["/s/*/v", "/idle"]}
    (entry,) = load_rules(rules, ()).arrays
    effects = effects_of(batch_of(*[(side, side)] * 3), rules)
    assert effects["/s/*/v", Outcome.MATCHED_PATH] == 6
    assert effects[entry, Outcome.CHOSEN] == 12
    assert effects[entry, Outcome.APPLIED] == 6
    assert "/idle" not in {rule for rule, _ in effects}


@pytest.mark.parametrize(
    "guard",
    [
        {"critical_fields": ["/valves/0/open"]},
        {"forbid_unexpected": ["/valves/0/open"]},
        {"secret_fields": ["/valves/0/open"]},
        {"expect": [{"field": "/valves/0/open", "one_of": [None]}]},
    ],
)
@pytest.mark.parametrize(
    "own", [{"arrays": [{"field": "/valves", "key": "id"}]}, {"null_is_absent": True}]
)
def test_own_options_make_a_reject_only_of_the_record_whose_path_they_move(run, guard, own):
    moved, unmoved = {"valves": [{"id": "a", "open": None}]}, {"valves": [{"id": "a"}], "v": None}
    report = run(
        [pair("moved", moved, moved, **own), pair("not", unmoved, unmoved, **own)], rules=guard
    )
    assert report.rejects() == [(1, "moved", "invalid_rules")]
    assert report.rows("documents", "doc_id") == [("not",)]
