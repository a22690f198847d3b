"""The benchmark's inputs. Each is made once, and kept under `build/bench`."""

import compileall
import json
import random
import shutil
import subprocess
from datetime import date, timedelta
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

import pipeline
from tests.bench import make_fleet

HERE = Path(__file__).parent
FOLDER = HERE.parent.parent / "build/bench"
RULES = HERE / "fleet_rules.json"


def kept(name, make):
    path = FOLDER / name
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        make(FOLDER / f"{name}.partial")
        (FOLDER / f"{name}.partial").rename(path)
    return path


def release(commit):
    """The source at a commit, compiled as an installed package is."""

    def make(path):
        shutil.rmtree(path, ignore_errors=True)
        path.mkdir()
        git = ["git", "-C", HERE.parent.parent, "archive", commit, "pipeline", "sql"]
        subprocess.run(["tar", "-x", "-C", path], input=subprocess.check_output(git), check=True)
        compileall.compile_dir(path, quiet=1)

    return kept(f"release-{commit}", make)


def fleet(kind, pairs, seed=1):
    return kept(
        f"{kind}-{pairs}-{seed}.jsonl", lambda path: make_fleet.main(kind, pairs, path, seed)
    )


def records(pairs):
    with fleet("uniform", pairs).open(encoding="utf-8") as file:
        yield from map(json.loads, file)


def structs(pairs):
    """Without the port that is now and then a string, which a struct cannot hold."""

    def make(path):
        def mended(record):
            record["observed"]["network"]["port"] = 8883
            return record

        type_ = pa.array(map(mended, islice(records(pairs), 2000))).type
        rows = pa.array(map(mended, records(pairs)), type_)
        pq.write_table(pa.Table.from_struct_array(rows), path)

    return kept(f"structs-{pairs}.parquet", make)


def feed(side, pairs):
    def make(path):
        lines = [
            json.dumps({"doc_id": r["doc_id"], **r[side]}, ensure_ascii=False) + "\n"
            for r in records(pairs)
        ]
        random.Random(side).shuffle(lines)
        with path.open("w", encoding="utf-8") as file:
            file.writelines(lines)

    return kept(f"{side}-{pairs}.jsonl", make)


def with_own_rules(pairs):
    def make(path):
        with path.open("w", encoding="utf-8") as file:
            for number, record in enumerate(records(pairs)):
                own = [{"field": "/pump/pressure_bar", "tolerance_abs": 0.1 + number / 1e7}]
                file.write(json.dumps(record | {"tolerances": own}, ensure_ascii=False) + "\n")

    return kept(f"own-rules-{pairs}.jsonl", make)


def rules_with(name, **more):
    rules = json.loads(RULES.read_text())
    rules |= {option: rules.get(option, []) + entries for option, entries in more.items()}
    return kept(f"{name}.json", lambda path: path.write_text(json.dumps(rules)))


def many_rules():
    """Of every kind of pattern, and many of them share a prefix with the fleet's paths."""
    forms = ["/pump/x{}", "/sensors/*/x{}", "/sensors/{}/value", "/x{}/*"]
    entries = [{"field": forms[n % 4].format(n), "tolerance_ratio": 0.02} for n in range(9996)]
    return rules_with("many-rules", tolerances=entries)


def nights(count, pairs):
    """A report in which two fleets take turns, so that every night has new and fixed drift."""

    def make(path):
        layout = pipeline.Layout(labels={"model": "/target/model"})
        for night in range(30 - count, 30):
            source, day = (
                fleet("uniform", pairs, 1 + night % 2),
                date(2026, 1, 1) + timedelta(night),
            )
            pipeline.run(
                pipeline.Job(inputs=source, out=path, rules=RULES, layout=layout, run_date=day)
            )

    return kept(f"nights-{count}-{pairs}", make)


def scratch():
    shutil.rmtree(FOLDER / "out", ignore_errors=True)
    return FOLDER / "out"
