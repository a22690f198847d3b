"""Hostile inputs at full size, under caps: `python -m tests.bench.bad_days [NAME...]`."""

import gzip
import json
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.bench import inputs
from tests.bench.measure import measure

MAX_MIB, MAX_SECONDS = 2048, 120
GOOD = b'{"doc_id": "good", "target": {"v": 1}, "observed": {"v": 1}}\n'


def pair(doc_id, target, observed=None):
    record = {
        "doc_id": doc_id,
        "target": target,
        "observed": target if observed is None else observed,
    }
    return json.dumps(record, separators=(",", ":")).encode() + b"\n"


def gigabyte_line():
    yield b'{"doc_id": "x", "target": {"v": "'
    yield from [b"a" * 2**20] * 1024
    yield b'"}, "observed": {}}\n'


def swelling_gzip():
    """A gigabyte each of blank lines and of valid records that are nearly all one letter."""
    yield from [b"\n" * 2**20] * 1024
    yield from (pair(number, {"v": "a" * 2**19}) for number in range(1024))


def deep_nesting():
    yield b'{"observed": {}, "target": ' + b'{"a":' * 100_000 + b"1" + b"}" * 100_001 + b"\n"


def million_leaves():
    yield pair("x", {f"k{number}": number for number in range(500_000)})


def eight_million_leaves():
    yield pair("x", {"v": [0] * 4_000_000})


def long_key():
    yield pair("huge", {"k" * 4000: [0] * 500_000})
    yield from (pair(number, {f"{number:04000}": [0] * 1000}) for number in range(300))


def unique_keys():
    for number in range(100_000):
        yield pair(number, {f"{number:x}-{key}": key for key in range(60)})


def million_bad_records():
    yield from (b'{"doc_id": %d, "target": [%s\n' % (n, b"]}" * (n % 2)) for n in range(1_000_000))


def one_id():
    yield from [GOOD] * 1_000_000


def parquet_pairs(path, target, observed):
    table = pa.table({"doc_id": np.arange(len(target)), "target": target, "observed": observed})
    pq.write_table(table, path, store_schema=False)


def small_then_large(path, large=10_000):
    """An export sorted by model, whose file is small as the large rows are all alike."""
    sides = ['{"v":1}', json.dumps({"v": 1, "ignored": "c" * 200_000})]
    which = pa.array([0] * 20 + [1] * large, pa.int32())
    parquet_pairs(path, pa.DictionaryArray.from_arrays(which, sides), [sides[0]] * len(which))


def wide_struct(path, rows=4000, fields=4000):
    """Devices of 20 leaves each, in the union struct that Spark infers for a mixed fleet."""
    model = np.arange(rows) % (fields // 20)
    columns = [pa.array(np.arange(rows) * 1.5, mask=model != key // 20) for key in range(fields)]
    wide = pa.StructArray.from_arrays(columns, [f"k{key}" for key in range(fields)])
    parquet_pairs(path, wide, wide)


def golden_target():
    yield json.dumps({"doc_id": "g", "v": 1, "ignored": dict.fromkeys(range(50_000), 1)}).encode()


def its_devices():
    yield from (b'{"doc_id": %d, "model": "g", "v": 1}\n' % number for number in range(2000))


DAYS = [
    *(gigabyte_line, swelling_gzip, deep_nesting, million_leaves, eight_million_leaves),
    *(long_key, unique_keys, million_bad_records, one_id),
    *(small_then_large, wide_struct, golden_target),
]


def inputs_of(day):
    def lines(maker, first=()):
        is_packed = maker is swelling_gzip

        def make(path):
            with (gzip.open if is_packed else open)(path, "wb") as file:
                file.writelines([*first, *maker()])

        return inputs.kept(f"{maker.__name__}.jsonl{'.gz' * is_packed}", make)

    if day in (small_then_large, wide_struct):
        return [inputs.kept(f"{day.__name__}.parquet", day)]
    if day is golden_target:
        return ["--target", lines(day), "--observed", lines(its_devices), "--target-key", "/model"]
    return [lines(day, [GOOD])]


def try_day(day):
    options = {"max_fields": 1_000_000, "ignore_fields": ["/ignored", "/ignored/*"]}
    rules = inputs.kept("bad-days.json", lambda path: path.write_text(json.dumps(options)))
    out = inputs.scratch()
    command = [
        sys.executable,
        "-m",
        "pipeline",
        "run",
        *inputs_of(day),
        "--rules",
        rules,
        "--out",
        out,
    ]
    found = measure(command, max_mib=MAX_MIB, max_seconds=MAX_SECONDS)
    outcome = f"exit {found.code}: {found.errors[-200:]}"
    for file in out.glob("run_date=*/manifest.json"):
        manifest = json.loads(file.read_text())
        outcome = f"{manifest['counts']['documents']} documents, {manifest['rejects_by_reason']}"
        outcome += "" if any(out.glob("_history/*")) else ", but no history"
    cost = f"{found.seconds:6.1f} s{found.cpu_seconds:6.1f} CPU s{found.mib:6.0f} MiB"
    print(f"{day.__name__:22}{cost}  {outcome}", flush=True)
    return found.code


if __name__ == "__main__":
    sys.exit(sum(try_day(day) != 0 for day in DAYS if day.__name__ in sys.argv or not sys.argv[1:]))
