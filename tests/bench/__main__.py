"""The benchmarks: `python -m tests.bench [NAME...]`. Every figure is a ratio within one run."""

import argparse
import os
import sys
import time

import pipeline
from pipeline.report.views import VIEWS
from tests.bench import inputs
from tests.bench.measure import in_turn, measure
from tests.bench.others import floor_seconds

PAIRS = 100_000
BASELINE = os.environ.get("BASELINE", "2fbbf7f")
"""The commit to compare with: the first release, unless told."""


def twindiff(*arguments, rules=inputs.RULES):
    out = inputs.FOLDER / "out/report"
    return [sys.executable, "-m", "pipeline", "run", *arguments, "--rules", rules, "--out", out]


def script(name, *arguments):
    return [sys.executable, inputs.HERE / name, *arguments]


def peer(source):
    return script("peer_loop.py", source, inputs.RULES, inputs.FOLDER / "out/peer")


def table(title, commands, rounds):
    """Each command against the first."""
    inputs.scratch().mkdir()
    found = in_turn(commands, rounds)
    base = next(iter(found.values()))
    print(f"\n{title}\n{'':36}{'seconds':>8}{'MiB':>7}{'time':>8}{'speed':>8}{'CPU':>8}")
    for name, one in found.items():
        ratio = one.seconds / base.seconds
        ratios = f"{ratio:7.2f}x{1 / ratio:7.2f}x{one.cpu_seconds / base.cpu_seconds:7.2f}x"
        print(f"{name:36}{one.seconds:8.1f}{one.mib:7.0f}{ratios}", flush=True)
    return found


def speed(rounds):
    for kind in ("uniform", "ragged"):
        source = inputs.fleet(kind, PAIRS)
        table(
            f"{PAIRS:,} {kind} pairs",
            {"peer_loop.py": peer(source), "twindiff": twindiff(source)},
            rounds,
        )


def baseline(rounds):
    """By CPU time, which repeats far better than the clock does."""
    print(f"\nCPU seconds for {PAIRS:,} pairs\n{'':12}{BASELINE:>9}{'now':>9}{'time':>8}")
    for kind in ("uniform", "ragged"):
        python, *arguments = now = twindiff(inputs.fleet(kind, PAIRS))
        # With -P, Python does not look in the working folder first.
        then = ["env", f"PYTHONPATH={inputs.release(BASELINE)}", python, "-P", *arguments]
        old, new = (
            one.cpu_seconds for one in in_turn({BASELINE: then, "now": now}, rounds).values()
        )
        print(f"{kind:12}{old:9.2f}{new:9.2f}{new / old:7.2f}x", flush=True)


def options(rounds):
    source = inputs.fleet("uniform", PAIRS)
    keyed = inputs.rules_with("keyed", arrays=[{"field": "/sensors", "key": "id"}])
    commands = {
        "JSONL, every leaf": twindiff(source),
        "--only-deviations": twindiff(source, "--only-deviations"),
        "Parquet with JSON text": twindiff(inputs.json_text(PAIRS)),
        "Parquet structs": twindiff(inputs.structs(PAIRS)),
        "/sensors keyed by id": twindiff(source, rules=keyed),
        "10,000 entries": twindiff(source, rules=inputs.many_rules()),
        "20 expectations, 1,000 waivers": twindiff(source, rules=inputs.policy(PAIRS)),
        "other rules on every record": twindiff(inputs.with_own_rules(PAIRS)),
    }
    table(f"{PAIRS:,} uniform pairs", commands, rounds)


def feeds(path_of):
    return [word for side in ("target", "observed") for word in (f"--{side}", path_of(side))]


def scale(rounds):
    commands = {
        f"{count:,} {kind} pairs": twindiff(inputs.fleet(kind, count))
        for kind in ("uniform", "ragged")
        for count in (5 * PAIRS, PAIRS // 2)
    }
    shuffled = feeds(lambda side: inputs.feed(side, 5 * PAIRS))
    table("Scale", commands | {f"{5 * PAIRS:,} devices in feeds": twindiff(*shuffled)}, rounds)


def large(rounds):
    """Each runs once, and only if named. It needs 60 GB of disk, and removes its inputs."""

    def once(title, *arguments):
        command = script("alone.py", inputs.RULES, inputs.scratch(), *arguments)
        found = measure(command)
        print(f"{title:32}{found.seconds:6.0f} s{found.mib:6.0f} MiB  {found.errors}", flush=True)
        for path in arguments:
            path.unlink()

    once(f"{50 * PAIRS:,} pairs", inputs.repeated(inputs.fleet("uniform", PAIRS), 50, "pairs"))
    sides = (inputs.repeated(inputs.feed(one, PAIRS), 80, one) for one in ("target", "observed"))
    once(f"{80 * PAIRS:,} devices in feeds", *sides)


def others(rounds):
    source, sample, out = (
        inputs.fleet("uniform", PAIRS),
        inputs.fleet("uniform", PAIRS // 50),
        inputs.FOLDER / "out/other",
    )
    commands = {
        "twindiff": twindiff(source),
        "peer_loop.py": peer(source),
        "DuckDB json_tree": script("others.py", "json_tree", source, out),
        "DeepDiff, a 50th of them, one core": script("others.py", "deepdiff", sample, out),
    }
    table(f"{PAIRS:,} uniform pairs", commands, rounds)
    (leaves,) = (inputs.FOLDER / "out/report").glob("run_date=*/leaves")
    floor = floor_seconds(source, leaves) / os.cpu_count()
    print(f"{'the floor, if spread over all cores':36}{floor:8.1f}")


def morning(rounds):
    report, command = inputs.nights(30, PAIRS), [sys.executable, "-m", "pipeline"]
    labels = [word for name, at in inputs.LABELS.items() for word in ("--label", f"{name}={at}")]
    commands = {
        "one night's run": twindiff(inputs.fleet("uniform", PAIRS), *labels),
        "summary": [*command, "summary", report],
        "show": [*command, "show", report, "pump-00054321"],
        "html": [*command, "html", report, "--out", inputs.FOLDER / "out/page.html"],
    }
    table(f"30 dates of {PAIRS:,} devices", commands, rounds)


def suggest(rounds):
    """Against the run with no rules, whose report it reads."""
    command, out = [sys.executable, "-m", "pipeline"], inputs.FOLDER / "out/report"
    for kind in ("uniform", "ragged"):
        commands = {
            "run": [*command, "run", inputs.fleet(kind, PAIRS), "--out", out],
            "suggest": [*command, "suggest", out],
        }
        table(f"{PAIRS:,} {kind} pairs with no rules", commands, rounds)


def drifted(rounds):
    """Each runs once."""
    report, command = inputs.all_drifted(10, PAIRS), [sys.executable, "-m", "pipeline"]
    last = "WHERE run_date = '2026-01-10'"
    commands = {
        "summary": [*command, "summary", report],
        "html": [*command, "html", report, "--out", inputs.FOLDER / "out/page.html"],
        "suggest": [*command, "suggest", report],
    } | {
        view.split()[0]: [*command, "query", report, f"SELECT max(hash(v)) FROM (FROM {view}) v"]
        for view in ("open_drift", f"drift_changes {last}")
    }
    table(f"10 dates of {60 * PAIRS:,} deviations", commands, 1)


def views(rounds):
    def seconds(report, view):
        with pipeline.open_report(report) as db:
            started = time.perf_counter()
            day = "closed" if view == "episodes" else "run_date"
            db.execute(f"SELECT max(hash(v)) FROM {view} v WHERE {day} = '2026-01-30'").fetchall()
            return time.perf_counter() - started

    reports = [inputs.nights(count, PAIRS) for count in (2, 30)]
    print(f"\nA view of one date, in ms\n{'':20}{'2 dates':>9}{'30 dates':>9}{'time':>8}")
    for view in VIEWS:
        times = [[seconds(report, view) for report in reports] for _ in range(rounds)]
        few, many = map(min, zip(*times, strict=True))
        print(f"{view:20}{few * 1000:9.0f}{many * 1000:9.0f}{many / few:7.2f}x", flush=True)


USUAL = (speed, baseline, options, scale, others, suggest, morning, views, drifted)
BENCHMARKS = {one.__name__: one for one in (*USUAL, large)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", help=f"of {', '.join(BENCHMARKS)}; all but large if none"
    )
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for name in arguments.names or [one.__name__ for one in USUAL]:
        BENCHMARKS[name](arguments.rounds)
