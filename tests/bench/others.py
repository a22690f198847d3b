"""Other ways to do the job, or part of it: `others.py NAME PAIRS.jsonl OUT`."""

import json
import sys
import time
from pathlib import Path

JSON_TREE = """
COPY (
    WITH pairs AS (FROM read_json($1, columns = {doc_id: VARCHAR, target: JSON, observed: JSON})),
    t AS (SELECT doc_id, fullkey, atom, type FROM pairs, json_tree(target) WHERE atom IS NOT NULL),
    o AS (SELECT doc_id, fullkey, atom, type FROM pairs, json_tree(observed) WHERE atom IS NOT NULL)
    SELECT doc_id, fullkey, t.atom AS target, o.atom AS observed, t.type, o.type AS observed_type,
        coalesce(
            abs(try_cast(o.atom AS DOUBLE) - try_cast(t.atom AS DOUBLE))
                <= 0.02 * abs(try_cast(t.atom AS DOUBLE)),
            t.atom = o.atom
        ) AS agrees
    FROM t FULL JOIN o USING (doc_id, fullkey)
) TO $2 (FORMAT parquet, COMPRESSION zstd)
"""


def deepdiff(source, out):
    from deepdiff import DeepDiff

    with open(source, encoding="utf-8") as pairs, open(out, "w", encoding="utf-8") as report:
        for pair in map(json.loads, pairs):
            found = DeepDiff(
                pair["target"], pair["observed"], math_epsilon=0.02, exclude_paths=["root['meta']"]
            )
            print(found, file=report)


def json_tree(source, out):
    import duckdb

    duckdb.execute(JSON_TREE, [source, out])


def floor_seconds(source, leaves):
    """The CPU time of what any tool must do: validate the input, and write the finished rows."""
    import msgspec
    import pyarrow as pa
    import pyarrow.parquet as pq

    started = time.process_time()
    with open(source, "rb") as pairs:
        for line in pairs:
            line.decode()
            msgspec.json.decode(line, type=msgspec.Raw)
    seconds = time.process_time() - started
    words = ["doc_id", "path", "status", "target_type", "observed_type", "unit", "rule"]
    for file in Path(leaves).iterdir():
        rows = pq.ParquetFile(file, read_dictionary=words).read().unify_dictionaries()
        started = time.process_time()
        pq.write_table(
            rows,
            pa.BufferOutputStream(),
            compression="zstd",
            use_dictionary=words,
            write_statistics=False,
        )
        seconds += time.process_time() - started
    return seconds


if __name__ == "__main__":
    {"deepdiff": deepdiff, "json_tree": json_tree}[sys.argv[1]](*sys.argv[2:])
