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
LABELS = {"model": "/target/model", "site": "/target/site/name", "host": "/target/network/host"}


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


def json_text(pairs):
    """Parquet with each side as a string, as pyarrow writes it unless told otherwise."""

    def make(path):
        def text(record):
            sides = ("target", "observed")
            return record | {side: json.dumps(record[side], ensure_ascii=False) for side in sides}

        pq.write_table(pa.Table.from_pylist(list(map(text, records(pairs)))), path)

    return kept(f"text-{pairs}.parquet", make)


def repeated(source, times, name):
    """A file so many times over, under new ids. Each copy of a feed is scattered over the whole."""

    def make(path):
        lines = source.read_bytes().splitlines(keepends=True)
        rng = random.Random(name)
        first_copy = [rng.randrange(times) for _ in lines]
        with path.open("wb") as file:
            for turn in range(times):
                file.writelines(
                    line.replace(b'"pump-', b'"%03d-' % ((first + turn) % times), 1)
                    for line, first in zip(lines, first_copy, strict=True)
                )

    return kept(f"{name}-{times}.jsonl", make)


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


def policy(pairs):
    """20 expectations of every kind, which match half of the rows; severities; 1,000 waivers."""
    conditions = {
        "/firmware": {"min_version": "2.3"},
        "/model": {"matches": "PX-[1-8]00"},
        "/site/name": {"present": True},
        "/site/lat": {"min": -90, "max": 90},
        "/site/lon": {"min": -180, "max": 180},
        "/pump/pressure_bar": {"min": 2, "max": 8},
        "/pump/rpm": {"one_of": [1450, 2900, 3500]},
        "/pump/mode": {"one_of": ["auto", "eco"]},
        "/pump/motor/volts": {"min": "target"},
        "/pump/motor/amps": {"max": 29.5},
        "/network/host": {"matches": r"gw-[0-9]+\.plant\.example"},
        "/network/port": {"one_of": [8883, 443]},
        "/network/tls": {"one_of": [True]},
        "/network/dns/*": {"matches": r"192\.0\.2\.[0-9]+"},
        "/network/telnet": {"present": False},
        "/debug": {"present": False},
        "/sensors/*/kind": {"one_of": ["temp", "vibration", "humidity"]},
        "/sensors/*/value": {"min": 0, "max": 119},
        "**/high": {"max": "target"},
        "/certificate": {"after": "+30d"},
    }
    waiver = {"fields": ["/pump/*", "/firmware"], "until": "2099-01-01"}
    return rules_with(
        f"policy-{pairs}",
        expect=[{"field": field} | one for field, one in conditions.items()],
        critical_fields=["/firmware", "/pump/*"],
        minor_fields=["/calibration/*", "**/low"],
        waivers=[
            waiver | {"ids": [f"pump-{n * pairs // 1000:08}"], "reason": f"CHG-{n}"}
            for n in range(1000)
        ],
    )


def nights(count, pairs):
    """A report in which two fleets take turns, so that every night has new and fixed drift.

    On each of the last five nights, one more device in 4,000 drops out for good.
    """

    def make(path):
        layout = pipeline.Layout(labels=LABELS)
        source = FOLDER / "night.jsonl"
        for night in range(30 - count, 30):
            with (
                fleet("uniform", pairs, 1 + night % 2).open("rb") as lines,
                source.open("wb") as file,
            ):
                file.writelines(line for n, line in enumerate(lines) if n % 4000 > night - 25)
            day = date(2026, 1, 1) + timedelta(night)
            pipeline.run(
                pipeline.Job(inputs=source, out=path, rules=RULES, layout=layout, run_date=day)
            )
        source.unlink()

    return kept(f"nights-{count}-{pairs}", make)


def all_drifted(count, pairs):
    """A report in which every one of each device's 60 leaves deviates, every night."""

    def make(path):
        source = FOLDER / "night.jsonl"
        for night in range(count):
            with source.open("w") as file:
                for number in range(pairs):
                    target = {f"k{key}": key for key in range(60)}
                    observed = dict.fromkeys(target, -1 - (number * 7 + night) % 5000 / 8)
                    record = {"doc_id": f"pump-{number:08}", "site": f"s{number % 20}"}
                    print(json.dumps(record | {"target": target, "observed": observed}), file=file)
            layout = pipeline.Layout(labels={"site": "/site"})
            day = date(2026, 1, 1) + timedelta(night)
            pipeline.run(pipeline.Job(inputs=source, out=path, layout=layout, run_date=day))
        source.unlink()

    return kept(f"drifted-{count}-{pairs}", make)


def scratch():
    shutil.rmtree(FOLDER / "out", ignore_errors=True)
    return FOLDER / "out"
