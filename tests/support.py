"""What many tests need: samples, input files, and a report as a stock DuckDB sees it."""

import base64
import gzip
import json
import os
import re
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from datetime import date
from functools import cache
from pathlib import Path

import duckdb

import pipeline
from pipeline.history import frames

ROOT = Path(__file__).parent.parent
SAMPLES = ROOT / "data/samples"
FAULTS = ROOT / "tests/faults"
"""Small inputs, all made up, in the shapes that have misled a comparison."""
TWINDIFF = [sys.executable, "-m", "pipeline"]
IS_THOROUGH = bool(os.environ.get("THOROUGH"))
"""`make test THOROUGH=1`, as CI runs it, takes no short cut."""


def all_if_thorough(cases, *, else_every):
    """For the cases within one test, what the mark `sample` is for a test's parameters."""
    return cases if IS_THOROUGH else cases[::else_every]


def pair(doc_id, target, observed, **more):
    return {"doc_id": doc_id, "target": target, "observed": observed, **more}


def fleet(count, observed=1, leaves=1):
    keys = [f"v{number}" for number in range(leaves)]
    return [
        pair(f"d{n}", dict.fromkeys(keys, 1), dict.fromkeys(keys, observed)) for n in range(count)
    ]


def nested_strings(depth):
    """JSON in a string, in JSON, and so on. Escapes by code point keep it from doubling."""
    text = "[]"
    for _ in range(depth - 1):
        text = '["{}"]'.format(text.replace("\\", r"\u005c").replace('"', r"\u0022"))
    return text


def lines(records):
    """A record that is text or bytes already is written as it is."""
    texts = (
        one if isinstance(one, str | bytes) else json.dumps(one, ensure_ascii=False)
        for one in records
    )
    return b"".join((text.encode() if isinstance(text, str) else text) + b"\n" for text in texts)


def write(name, content):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_lines(name, records):
    return write(name, lines(records))


def unpacked(page):
    """A page's text, with the JSON of its packs in their place."""
    return re.sub(
        r'(?<=")H4sI[^"]*',
        lambda pack: gzip.decompress(base64.b64decode(pack[0])).decode(),
        Path(page).read_text(),
    )


def run_the_demo(out):
    """Writes the report that `make demo` does."""
    labels = {"site": "/site", "model": "/model"}
    layout = pipeline.Layout(target_at="/target", observed_at="/observed", labels=labels)
    for night in (SAMPLES / "nights").iterdir():
        files = {
            "target": SAMPLES / f"{'earlier-' if night.stem < '2026-03-06' else ''}targets.jsonl",
            "observed": night,
            "rules": SAMPLES / "rules.yaml",
        }
        run_date = date.fromisoformat(night.stem)
        pipeline.run(pipeline.Job(**files, out=out, layout=layout, run_date=run_date))


@contextmanager
def without_history(report, but=lambda file: False):
    """Undoes what the block does to a report's history, as if an earlier release had run in it.

    Of the files that it stores, those stay that `but` picks.
    """
    folder = Path(report, "_history")
    before = {file: file.read_bytes() for file in history_files(report)}
    yield
    # Their keys differ from run to run, and a seeded choice has to meet them in one order.
    added = set(history_files(report)) - before.keys()
    for file in sorted(added, key=lambda file: (file.parent.name.split(".")[:2], file.name)):
        if not but(file):
            file.unlink()
    for file, content in before.items():
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(content)
    for state in folder.glob("*/"):
        if state.is_dir() and not any(state.iterdir()):
            state.rmdir()


def in_small_partitions(monkeypatch, rows):
    """Makes the history's step treat a few devices as it does millions."""
    monkeypatch.setattr(frames, "ROWS_PER_PARTITION", rows)
    monkeypatch.setattr(frames, "BYTES_IN_MEMORY", 20 * rows)


def history_files(report="report", pattern="**/*"):
    return sorted(path for path in Path(report, "_history").glob(pattern) if path.is_file())


def stored_states(report="report"):
    """The kind and date of each, as `step.2026-03-01`."""
    folders = {file.parent.name for file in history_files(report, "*/*")}
    return sorted(folder.rsplit(".", 2)[0] for folder in folders)


@cache
def _stock_duckdb():
    return duckdb.connect(config={"threads": 1, "enable_external_file_cache": False})


def sql(query, *parameters):
    with _stock_duckdb().cursor() as db:
        return db.execute(query, parameters).fetchall()


def query(text, report="report"):
    """The sorted rows of a query over a report's views."""
    with pipeline.open_report(report) as db:
        return db.sql(f"FROM ({text}) ORDER BY ALL").fetchall()


def start(*arguments, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*TWINDIFF, *map(str, arguments)], **(pipes | options))


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.005)
    return found


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Report:
    """One date's folder."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.manifest = json.loads((self.folder / "manifest.json").read_text())
        self.counts, self.warnings = self.manifest["counts"], self.manifest["warnings"]
        for feed in self.manifest["feeds"].values():
            assert sum(feed.values()) == 2 * feed["records"], "every record is accounted for"

    def rows(self, table, columns="*", where="true"):
        source = "read_parquet(?, hive_partitioning = false)"
        query = f"SELECT {columns} FROM {source} WHERE {where} ORDER BY ALL"
        return sql(query, f"{self.folder}/{table}/*.parquet")

    def leaves(self):
        return [row for (row,) in self.rows("leaves", "struct_pack(*COLUMNS(*))")]

    def statuses(self):
        return self.rows("leaves", "doc_id, path, status")

    def rejects(self):
        return self.rows("rejects", "record, doc_id, reason")

    def tables(self):
        """All but where the rejects lay, which depends on the files."""
        whole = {table: self.rows(table) for table in ("leaves", "documents", "paths")}
        return whole | {"rejects": self.rows("rejects", "doc_id, reason")}
