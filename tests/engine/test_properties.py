"""The engine against the reference comparer. `make fuzz` runs these for minutes."""

import json
import random
import tempfile
from contextlib import suppress
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
from hypothesis import given
from hypothesis import strategies as st

import pipeline
from pipeline.read.files.formats.json import to_json_lines
from pipeline.read.records.raw import parse_record
from pipeline.support.errors import RecordError
from tests import reference
from tests.engine import strategies
from tests.engine.strategies import write
from tests.support import Report, lines, pair

seeds = st.integers(0, 2**32)
ANCHOR = pair("anchor", {"sure": []}, {"sure": []}, model="of no override")
"""A run needs something to judge. No rule can move an empty array to where it is ignored."""


def run_and_check(folder, file, records, rules):
    rules_file = Path(folder, "rules.json")
    rules_file.write_text(plain_json(rules), "utf-8")
    layout = pipeline.Layout(labels={"model": "/model"})
    summary = pipeline.run(
        pipeline.Job(
            inputs=file,
            out=Path(folder, "out"),
            rules=rules_file,
            layout=layout,
            run_date=reference.RUN_DATE,
        )
    )
    report = Report(summary.report)
    expected, rejects = {}, []
    for record in records:
        try:
            expected[record["doc_id"]] = reference.compare(
                record, rules, {"model": record.get("model")}
            )
        except reference.RejectError as reject:
            rejects.append((record["doc_id"], *reject.args))
    assert report.rows("rejects", "doc_id, reason") == sorted(rejects)
    reference.assert_agrees(report.leaves(), expected)
    presence = dict(report.rows("documents", "doc_id, presence"))
    for record in (record for record in records if record["doc_id"] in expected):
        if presence[record["doc_id"]] == "untargeted":
            assert all(row["target_value"] is None for row in expected[record["doc_id"]].values())
        else:
            assert presence[record["doc_id"]] == ("compared" if record["observed"] else "silent")
    documents = [
        document_of(name, presence[name], rows.values()) for name, rows in expected.items()
    ]
    assert report.rows("documents", "doc_id, conforms, severity, waived") == sorted(documents)


def document_of(doc_id, presence, rows):
    severities = {row["severity"] for row in rows if row["deviates"]}
    worst = next((one for one in ("critical", "major", "minor") if one in severities), None)
    conforms = presence == "compared" and not severities
    return doc_id, conforms, worst, sum(row["waiver"] is not None for row in rows)


def plain_json(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{json.dumps(k)}:{plain_json(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(plain_json, value)) + "]"
    return value if isinstance(value, reference.Number) else json.dumps(value)


@given(strategies.fleets(), strategies.rules, seeds)
def test_jsonl(records, rules, seed):
    records = [*records, ANCHOR]
    # Neighbours that are written alike have the same shape, and others do not.
    texts = [write(record, random.Random(seed + n // 3)) for n, record in enumerate(records)]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "fleet.jsonl").write_bytes(lines(texts))
        run_and_check(folder, Path(folder, "fleet.jsonl"), records, rules)


@given(strategies.fleets(), strategies.spelling_rules, seeds)
def test_spellings(records, rules, seed):
    test_jsonl.hypothesis.inner_test(records, rules, seed)


@given(strategies.fleets(), strategies.key_rules, seeds)
def test_rewritten_keys(records, rules, seed):
    test_jsonl.hypothesis.inner_test(records, rules, seed)


@given(strategies.fleets(), strategies.guarding_rules, seeds)
def test_guards(records, rules, seed):
    test_jsonl.hypothesis.inner_test(records, rules, seed)


def pinned_to(record, rules, rng):
    """A waiver for some of what one record has. Other records have other values there."""
    observed, absent = {}, ["/of no record"]
    rows = {}
    with suppress(reference.RejectError):
        rows = reference.compare(record, rules, {"model": record["model"]})
    for path, row in rows.items():
        type_, text = row["observed_type"], row["observed_value"]
        if rng.random() < 0.3 or text == "***":
            continue
        if type_ is None:
            absent.append(path)
        elif text is None:
            observed[path] = {"object": {"...": None}, "array": ["..."]}[type_]
        else:
            observed[path] = text if type_ == "string" else reference.parse(text)
    whom = rng.choice([{}, {"ids": ["0", "2", "3"]}, {"when": {"model": "p1"}}])
    pins = {"absent": absent} | ({"observed": observed} if observed else {})
    return pins | whom | {"reason": f"as on {record['doc_id']}"}


@given(strategies.fleets(), strategies.rules | strategies.spelling_rules, seeds)
def test_pinned_waivers(records, rules, seed):
    rng = random.Random(seed)
    waivers = [*rules.get("waivers", []), *(pinned_to(one, rules, rng) for one in records[1::2])]
    rng.shuffle(waivers)
    test_jsonl.hypothesis.inner_test(records, rules | {"waivers": waivers}, seed)


@given(strategies.fleets(), strategies.rules, seeds)
def test_parquet_with_json_text(records, rules, seed):
    names = ("doc_id", "model", "target", "observed")
    records = [{name: record.get(name) for name in names} for record in [*records, ANCHOR]]
    rows = [r | {side: write(r[side], random.Random(seed)) for side in names[2:]} for r in records]
    with tempfile.TemporaryDirectory() as folder:
        pq.write_table(pa.Table.from_pylist(rows), Path(folder, "fleet.parquet"))
        run_and_check(folder, Path(folder, "fleet.parquet"), records, rules)


SCALAR_TYPES = {
    pa.int64(): st.integers(-3, 3) | st.sampled_from([2**53, 2**53 + 1]),
    pa.float64(): st.sampled_from([0.0, 4.0, 4.2, 3.8, 0.1, float("nan"), float("-inf")]),
    pa.string(): strategies.strings,
    pa.bool_(): st.booleans(),
}


def structs_of(inner):
    return st.dictionaries(strategies.keys, inner, min_size=1, max_size=3).map(pa.struct)


arrow_types = st.recursive(
    st.sampled_from(list(SCALAR_TYPES)),
    lambda inner: (
        structs_of(inner) | inner.map(pa.list_) | inner.map(lambda t: pa.map_(pa.string(), t))
    ),
    max_leaves=6,
)


def values_of(type_):
    if pa.types.is_struct(type_):
        return st.fixed_dictionaries({f.name: values_of(f.type) | st.none() for f in type_})
    if pa.types.is_map(type_):
        return st.dictionaries(strategies.keys, values_of(type_.item_type) | st.none(), max_size=3)
    if pa.types.is_list(type_):
        return st.lists(values_of(type_.value_type) | st.none(), max_size=3)
    return SCALAR_TYPES[type_]


def as_json(value, type_):
    if value is None or not pa.types.is_nested(type_):
        return reference.parse(json.dumps(value))
    if pa.types.is_struct(type_):
        return {f.name: as_json(value[f.name], f.type) for f in type_ if value[f.name] is not None}
    if pa.types.is_map(type_):
        return {key: as_json(one, type_.item_type) for key, one in value.items()}
    return [as_json(one, type_.value_type) for one in value]


@given(st.data(), structs_of(arrow_types), strategies.policies, st.sampled_from([1, 1000]))
def test_parquet_with_structs_and_maps(data, type_, rules, padding):
    """Small files go through JSON text and large ones stay in Arrow, so some are padded."""
    sides = data.draw(
        st.lists(st.tuples(values_of(type_), values_of(type_)), min_size=1, max_size=5)
    )
    type_ = pa.struct([*type_, ("sure", pa.list_(pa.bool_()))])
    empty = dict.fromkeys(type_.names) | {"sure": []}
    sides = [(empty | a, empty | b) for a, b in sides] + [(empty, empty)] * padding
    rows = [pair(str(number), *both) for number, both in enumerate(sides)]
    schema = pa.schema([("doc_id", pa.string()), ("target", type_), ("observed", type_)])
    records = [
        pair(r["doc_id"], as_json(r["target"], type_), as_json(r["observed"], type_)) for r in rows
    ]
    with tempfile.TemporaryDirectory() as folder:
        pq.write_table(pa.Table.from_pylist(rows, schema), Path(folder, "fleet.parquet"))
        run_and_check(folder, Path(folder, "fleet.parquet"), records, rules)


@given(st.lists(strategies.documents, min_size=1, max_size=5), seeds)
def test_cutting_text_finds_the_leaves_that_a_parser_does(documents, seed):
    texts = [write(document, random.Random(seed)) for document in documents]
    long = pipeline.explode_documents(
        pl.DataFrame({"doc_id": range(len(texts)), "document": texts})
    )
    expected = [
        (str(number), path, reference.text_of(value), reference.type_of(value))
        for number, text in enumerate(texts)
        for path, value in reference.walk(reference.parse(text), "", {})
        if reference.text_of(value) is not None
    ]
    assert sorted(long.rows()) == sorted(expected)


@given(st.lists(strategies.documents, max_size=4), seeds, st.integers(1, 40))
def test_cutting_an_array_finds_the_records_that_a_parser_does(documents, seed, block_size):
    text = write(documents, random.Random(seed)).replace("\r", "\n").encode()
    blocks = (text[start : start + block_size] for start in range(0, len(text), block_size))
    found = b"".join(to_json_lines(blocks)).split(b"\n")
    assert [reference.parse(line) for line in found if line.strip()] == documents


@given(strategies.documents, seeds)
def test_damaged_text_is_valid_only_if_a_second_parser_agrees(document, seed):
    rng = random.Random(seed)
    for _ in range(20):
        text = bytearray(write(document, rng).encode())
        place = rng.randrange(len(text))
        text[place : place + rng.randint(0, 1)] = rng.choice(
            [b"", *(bytes([c]) for c in b'"\\{}[],:0-.eu \x01\xff')]
        )
        try:
            tree = reference.parse(text.decode())
            json.dumps(tree, ensure_ascii=False).encode()
        except ValueError:
            tree = None
        try:
            is_valid = parse_record(bytes(text)) is not None
        except RecordError:
            is_valid = False
        assert is_valid == isinstance(tree, dict), text
