"""Takes a request. For each number on its input, calls `compare_pairs` so often, and times that."""

import json
import sys
import time

import polars as pl

from pipeline import compare_pairs

rules = json.loads(sys.argv[1])
sides = {side: [json.dumps(rules.pop(side))] for side in ("target", "observed")}
pairs = pl.DataFrame({"doc_id": ["example"], **sides})
for line in sys.stdin:
    started = time.process_time()
    for _ in range(int(line)):
        compare_pairs(pairs, rules)
    print(time.process_time() - started, flush=True)
