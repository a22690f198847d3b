"""Runs a job, and says what share of it the starting process did alone: RULES OUT INPUT [INPUT]."""

import sys
import time

from pipeline.support.workers import become_a_worker, collect_garbage_seldom

if __name__ == "__main__":
    started = time.perf_counter()
    collect_garbage_seldom()
    become_a_worker()
    import pipeline

    rules, out, *files = sys.argv[1:]
    inputs = {"inputs": files} if len(files) == 1 else {"target": files[0], "observed": files[1]}
    shared = 0.0

    def progress(stage, done, total):
        global shared
        shared += time.perf_counter() * ((done == total) - (done == 0))

    summary = pipeline.run(pipeline.Job(**inputs, rules=rules, out=out), progress=progress)
    alone = 1 - shared / (time.perf_counter() - started)
    print(f"{summary.documents:,} documents, {alone:.1%} alone", end="", file=sys.stderr)
