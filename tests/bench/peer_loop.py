#!/usr/bin/env python3
"""The script a good engineer would write instead: peer_loop.py PAIRS.jsonl RULES.json OUT_DIR.

orjson, one recursive walk of both documents, one process a core, every leaf written to Parquet.
A speed baseline only: it checks no input and compares in binary floating point.
Needs orjson and pyarrow.
"""

import functools
import gc
import json
import multiprocessing
import os
import sys

import orjson
import pyarrow as pa
import pyarrow.parquet as pq

ABSENT = object()
TYPES = {
    int: "number",
    float: "number",
    str: "string",
    bool: "boolean",
    type(None): "null",
    dict: "object",
    list: "array",
}
SCHEMA = pa.schema(
    [(name, pa.string()) for name in ("doc_id", "path", "status", "target_type", "observed_type")]
    + [("target_value", pa.string()), ("observed_value", pa.string())]
    + [("delta", pa.float64()), ("allowed", pa.float64()), ("unit", pa.string())]
)
CHUNK_BYTES = 8 << 20


def covers(pattern, path):
    return path.startswith(pattern[:-1]) if pattern.endswith("/*") else path == pattern


def compare_chunk(job):
    source, start, rules, out = job
    rows = []

    @functools.cache
    def rule_for(path):
        if any(covers(pattern, path) for pattern in rules.get("ignore_fields", [])):
            return None
        for entry in rules.get("tolerances", []):
            if covers(entry["field"], path):
                return entry.get("tolerance_abs"), entry.get("tolerance_ratio"), entry.get("unit")
        return None, rules.get("default_tolerance_ratio", 0), None

    def walk(doc, path, a, b):
        ta, tb = TYPES.get(type(a)), TYPES.get(type(b))
        if ta == "object" or tb == "object" or ta == "array" or tb == "array":
            left = a if ta == "object" else dict(enumerate(a)) if ta == "array" else {}
            right = b if tb == "object" else dict(enumerate(b)) if tb == "array" else {}
            if left or right:
                for key, value in left.items():
                    walk(doc, f"{path}/{key}", value, right.get(key, ABSENT))
                for key, value in right.items():
                    if key not in left:
                        walk(doc, f"{path}/{key}", ABSENT, value)
                return
        rule = rule_for(path)
        if rule is None:
            return
        delta = allowed = None
        if ta != tb:
            status = (
                "type_mismatch"
                if ta and tb
                else "missing_in_observed"
                if ta
                else "unexpected_in_observed"
            )
        elif ta == "number":
            delta = b - a
            allowed = rule[0] if rule[0] is not None else rule[1] * max(abs(a), abs(b))
            status = "in_tolerance" if abs(delta) <= allowed else "out_of_tolerance"
        else:
            status = "in_tolerance" if a == b else "out_of_tolerance"
        rows.append(
            (
                doc,
                path,
                status,
                ta,
                tb,
                str(a) if ta else None,
                str(b) if tb else None,
                delta,
                allowed,
                rule[2],
            )
        )

    with open(source, "rb") as file:
        if start:
            file.seek(start - 1)
            file.readline()
        while file.tell() < start + CHUNK_BYTES and (line := file.readline()):
            pair = orjson.loads(line)
            walk(pair["doc_id"], "", pair["target"], pair["observed"])
    if rows:
        columns = [
            pa.array(column, field.type)
            for column, field in zip(zip(*rows, strict=False), SCHEMA, strict=False)
        ]
        table = pa.table(columns, schema=SCHEMA)
        pq.write_table(table, f"{out}/{start:014}.parquet", compression="zstd")
    count = len(rows)
    rows.clear()
    return count


def main(source, rules_file, out):
    os.makedirs(out, exist_ok=True)
    with open(rules_file, encoding="utf-8") as file:
        rules = json.load(file)
    jobs = [(source, start, rules, out) for start in range(0, os.path.getsize(source), CHUNK_BYTES)]
    with multiprocessing.Pool(initializer=gc.disable) as pool:
        print(sum(pool.imap_unordered(compare_chunk, jobs)), "leaves")


if __name__ == "__main__":
    main(*sys.argv[1:])
