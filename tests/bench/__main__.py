"""The benchmarks: `python -m tests.bench [NAME...]`. Every figure is a ratio within one run."""

import argparse
import os
import shutil
import subprocess
import sys

from tests.bench import inputs
from tests.bench.endpoint import endpoint
from tests.bench.measure import in_turn, measure
from tests.bench.others import floor_seconds

PAIRS = 100_000
BASELINE = os.environ.get("BASELINE", "2fbbf7f")
"""The commit to compare with: the first release, unless told."""
WITH_SLOW_YAML = "def4c54"
STEP_IN_SQL = "afa9d8f"
"""The last release that took the history's step in DuckDB."""
BEFORE_DEFAULTS = "2c91998"
BEFORE_HOLDING = "08d65e3"
NIGHT = ("run", "summary", "html")
ONE_LABEL = ("--label", f"site={inputs.LABELS['site']}")
USUAL_FLAGS = ("--rules", inputs.RULES, *ONE_LABEL)
TODAY = [sys.executable, "-m", "pipeline"]


def twindiff(*arguments, rules=inputs.RULES):
    out = inputs.FOLDER / "out/report"
    return [*TODAY, "run", *arguments, "--rules", rules, "--out", out]


def script(name, *arguments):
    return [sys.executable, inputs.HERE / name, *arguments]


def peer(source):
    return script("peer_loop.py", source, inputs.RULES, inputs.FOLDER / "out/peer")


def keyed_rules():
    return inputs.rules_with("keyed", arrays=[{"field": "/sensors", "key": "id"}])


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
        commands = {"peer_loop.py": peer(source), "twindiff": twindiff(source)}
        if kind == "uniform":
            commands["twindiff, no rules"] = [
                *TODAY,
                "run",
                source,
                "--out",
                inputs.FOLDER / "out/report",
            ]
        table(f"{PAIRS:,} {kind} pairs", commands, rounds)


def baseline(rounds):
    """By CPU time, which repeats far better than the clock does."""
    print(f"\nCPU seconds for {PAIRS:,} pairs\n{'':12}{BASELINE:>9}{'now':>9}{'time':>8}")
    runs = {kind: twindiff(inputs.fleet(kind, PAIRS)) for kind in ("uniform", "ragged")}
    runs["keyed"] = twindiff(inputs.fleet("uniform", PAIRS), rules=keyed_rules())
    for kind, now in runs.items():
        then = [*inputs.released(BASELINE), *now[len(TODAY) :]]
        old, new = (
            one.cpu_seconds for one in in_turn({BASELINE: then, "now": now}, rounds).values()
        )
        print(f"{kind:12}{old:9.2f}{new:9.2f}{new / old:7.2f}x", flush=True)


def options(rounds):
    source = inputs.fleet("uniform", PAIRS)
    commands = {
        "JSONL, every leaf": twindiff(source),
        "--only-deviations": twindiff(source, "--only-deviations"),
        "Parquet with JSON text": twindiff(inputs.json_text(PAIRS)),
        "Parquet structs": twindiff(inputs.structs(PAIRS)),
        "two shuffled feeds": twindiff(*feeds(lambda side: inputs.feed(side, PAIRS))),
        "/sensors keyed by id": twindiff(source, rules=keyed_rules()),
        "10,000 entries": twindiff(source, rules=inputs.many_rules()),
        "20 expectations, 1,000 waivers": twindiff(source, rules=inputs.policy(PAIRS)),
        "other rules on every record": twindiff(inputs.with_own_rules(PAIRS)),
    }
    table(f"{PAIRS:,} uniform pairs", commands, rounds)


def streams(rounds):
    def run(source):
        # The Delta table has other ids than the run that it replaces.
        return twindiff(source, "--replace")

    def piped(source):
        return ["bash", "-c", 'cat "$0" | "$@"', source, *run("-")]

    source = inputs.fleet("uniform", PAIRS)
    commands = {
        "a JSONL file": run(source),
        "standard input": piped(source),
        "a Parquet file": run(inputs.json_text(PAIRS)),
        "a Delta table": run(inputs.delta(1)),
    }
    table(f"{PAIRS:,} uniform pairs", commands, rounds)
    commands = {
        "a JSONL file": run(million := inputs.repeated(source, 10, source.stem)),
        "standard input": piped(million),
        "a Delta table": run(inputs.delta(10)),
    }
    table(f"{10 * PAIRS:,} uniform pairs, run once", commands, 1)


def envelopes(rounds):
    def wrapped(source):
        return twindiff(inputs.as_one_value(source, wrapped=True), "--records-at", "/value")

    source = inputs.fleet("uniform", PAIRS)
    commands = {
        "a JSON array": twindiff(inputs.as_one_value(source, wrapped=False)),
        "an envelope": wrapped(source),
    }
    table(f"{PAIRS:,} uniform pairs", commands, rounds)
    million = inputs.repeated(source, 10, source.stem)
    commands = {
        "an envelope": wrapped(million),
        "init, on that envelope": [*TODAY, "init", inputs.as_one_value(million, wrapped=True)],
        "init, on JSONL with no targets": [
            *TODAY,
            "init",
            inputs.observed(10 * PAIRS),
        ],
    }
    table(f"{10 * PAIRS:,} uniform devices, run once", commands, 1)


def spellings(rounds):
    """Each against a fleet that needs no such rule, as deviations would slow the plain run down."""

    def run(change, **rules):
        name = change.__name__
        return twindiff(
            inputs.respelled(name, PAIRS, change), rules=inputs.rules_with(name, **rules)
        )

    kinds = "ip", "mac", "duration", "quantity", "boolean", "ranges", "text"
    compare_as = [{"field": f"/as/{kind}", "as": kind} for kind in kinds]
    commands = {
        "written alike": run(inputs.one_spelling),
        "compare_as": run(inputs.two_spellings, compare_as=compare_as),
    }
    table(f"{PAIRS:,} uniform pairs with seven more leaves", commands, rounds)
    without_prefixes = {"field": "/*", "keys": True, "match": "^[a-z-]+:", "to": ""}
    commands = {
        "as they are": twindiff(inputs.fleet("uniform", PAIRS)),
        "json_strings": run(inputs.pump_as_text, json_strings=["/pump"]),
        "lone": run(inputs.one_server, arrays=[{"field": "/network/dns", "lone": True}]),
        "unordered objects": run(
            inputs.shuffled_sensors, arrays=[{"field": "/sensors", "unordered": True}]
        ),
        "null_is_absent": run(inputs.with_a_null, null_is_absent=True),
        "rewritten keys": run(inputs.with_prefixes, rewrites=[without_prefixes]),
        "one record 60 strings deep": run(inputs.one_deep_record, json_strings=["/*"]),
    }
    table(f"{PAIRS:,} uniform pairs", commands, rounds)


def secrets(rounds):
    """A secret on every device, against a commit that masks none by default."""
    for change in (inputs.with_a_password, inputs.with_a_variable, inputs.with_a_url):
        source = inputs.respelled(change.__name__, PAIRS, change)
        now = twindiff(source)
        commands = {
            BEFORE_DEFAULTS: [*inputs.released(BEFORE_DEFAULTS), *now[len(TODAY) :]],
            "now": now,
        }
        table(f"{PAIRS:,} uniform pairs {change.__name__.replace('_', ' ')}", commands, rounds)


def selectors(rounds):
    def run(name, **rules):
        labels = "--label", "site=/site", "--label", "region=/region"
        source = inputs.with_own_sites(PAIRS // 10)
        return twindiff(source, *labels, rules=inputs.rules_with(name, **rules))

    terms = {"until": "2099-01-01", "reason": "known"}
    by_site = [{"when": {"site": f"s{number}"}} for number in range(1000)]
    by_two = [{"when": {"region": "eu"} | one["when"]} for one in by_site]
    by_field = [{"fields": [f"/k{number}"]} for number in range(9999)]
    tolerance = {"tolerances": [{"field": "/pump/*", "tolerance_ratio": 0.5}]}
    commands = {
        "1,000 waivers on one label": run("by-site", waivers=[terms | one for one in by_site]),
        "1,000 waivers on two": run("by-two", waivers=[terms | one for one in by_two]),
        "1,000 overrides on two": run("overrides", overrides=[tolerance | one for one in by_two]),
        "9,999 by fields, one by a label": run(
            "by-field", waivers=[terms | one for one in [*by_field, by_site[0]]]
        ),
    }
    table(f"{PAIRS // 10:,} pairs, each with a label of its own", commands, rounds)


def yaml(rounds):
    now = twindiff(*feeds(lambda side: inputs.yaml_files(3000) / side), "--id-from-path")
    then = [*inputs.released(WITH_SLOW_YAML), *now[len(TODAY) :]]
    table("6,000 YAML files", {f"{WITH_SLOW_YAML}, in pure Python": then, "now": now}, rounds)


def feeds(path_of):
    return [word for side in ("target", "observed") for word in (f"--{side}", path_of(side))]


def scale(rounds):
    """Second nights. The million are the smaller fleet ten times over, under new ids."""
    for kind, flags in (("uniform", USUAL_FLAGS), ("ragged", USUAL_FLAGS), ("uniform", ONE_LABEL)):
        small = [inputs.fleet(kind, PAIRS, seed) for seed in (1, 2)]
        large = [inputs.repeated(source, 10, source.stem) for source in small]
        commands = {}
        for count, sources in ((PAIRS, small), (10 * PAIRS, large)):
            report = inputs.FOLDER / f"report-of-{count}"
            commands[f"{count:,} devices"] = after_a_first_night(TODAY, sources, flags, report)
        rules = ", no rules" if flags == ONE_LABEL else ""
        table(f"A second night of {kind} pairs{rules}", commands, rounds)


def layers(rounds):
    folder = inputs.layered(PAIRS)
    labels = "--label", "model=/observed/model", "--label", "site=/site"
    names = "base", "model/{model}", "site/{site}", "host/{id}"
    feed = "--observed", folder / "feed.jsonl", "--observed-at", "/observed"
    commands = {
        "as pairs": twindiff(folder / "pairs.jsonl", *labels),
        "four layers, 2,000 host files": twindiff(
            *feed, *labels, *(f"--layer={folder / name}.yaml" for name in names)
        ),
    }
    table(f"{PAIRS:,} uniform devices", commands, rounds)


def peers(rounds):
    """The million are as many different devices, so that their readings do not repeat."""
    observed = {count: ("--observed", inputs.observed(count)) for count in (PAIRS, 10 * PAIRS)}
    commands = {
        "as pairs": twindiff(inputs.fleet("uniform", PAIRS), "--label", "model=/observed/model"),
        "--peers": twindiff(*observed[PAIRS], "--peers"),
        "--peers-by, 8 groups": twindiff(
            *observed[PAIRS], "--label=model=/model", "--peers-by=model"
        ),
        "--peers-by, 3,200 groups": twindiff(
            *observed[PAIRS],
            *("--label=model=/model", "--label=host=/network/host"),
            *("--peers-by=model", "--peers-by=host"),
        ),
    }
    table(f"{PAIRS:,} uniform devices", commands, rounds)
    commands = {
        f"{count:,} devices": twindiff(*feed, "--peers") for count, feed in observed.items()
    }
    table("--peers, run once", commands, 1)


def holding(rounds):
    """A second night of other devices under the same ids, against a commit that held no target."""
    sources = [f"--observed={inputs.observed(PAIRS, seed)}" for seed in (1, 2)]
    flags = ["--rules", inputs.RULES, "--label=model=/model", "--peers-by=model"]
    by_host = ["--label=host=/network/host", "--peers-by=host"]
    releases = {BEFORE_HOLDING: inputs.released(BEFORE_HOLDING), "now": TODAY}
    for groups, more in {8: [], 3200: by_host}.items():
        commands = {
            name: after_a_first_night(release, sources, flags + more, inputs.FOLDER / f"of-{name}")
            for name, release in releases.items()
        }
        table(f"A second night of {PAIRS:,} uniform devices in {groups:,} groups", commands, rounds)


def pinned(rounds):
    for pairs in (PAIRS // 10, PAIRS):
        plain = twindiff(inputs.fleet("uniform", pairs))
        commands = {"no waiver": plain, "10,000 pinned": [*plain, "--rules", inputs.pins(pairs)]}
        table(f"{pairs:,} uniform pairs", commands, rounds)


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


def history(rounds):
    """By CPU time. One more device is silent each night."""
    reports = {dates: inputs.fading(dates, 500) for dates in (10, 300)}
    # They are kept from run to run, so their history may be that of an earlier release.
    in_turn({dates: [*TODAY, "refresh", report] for dates, report in reports.items()}, 1)
    lenient = ("--run-date", "latest", "--max-nonconforming", "100%")
    questions = {
        "summary": ["summary"],
        "problems": ["problems"],
        "show": ["show", "pump-00000499"],
        "html": ["html", "--out", inputs.FOLDER / "out/page.html"],
        "check --where": ["check", *lenient, "--where", "site=Oslo"],
        "all of open_drift": ["query", "FROM open_drift"],
        "one date of drift_changes": [
            "query",
            f"FROM drift_changes WHERE run_date = '{inputs.LAST_NIGHT}'",
        ],
        "SELECT 1": ["query", "SELECT 1"],
    }
    print(f"\nCPU seconds for 500 devices\n{'':28}{'10 dates':>10}{'300 dates':>10}{'time':>8}")
    for name, (command, *more) in questions.items():
        commands = {dates: [*TODAY, command, report, *more] for dates, report in reports.items()}
        few, many = (found.cpu_seconds for found in in_turn(commands, rounds).values())
        print(f"{name:28}{few:10.2f}{many:10.2f}{many / few:7.2f}x", flush=True)


def after_a_first_night(release, sources, flags, report):
    """Runs the first of two sources into a new report, and returns the command for the second."""
    shutil.rmtree(report, ignore_errors=True)
    first, second = (
        [*release, "run", source, *flags, "--out", report, "--run-date", f"2026-01-0{day}"]
        for day, source in enumerate(sources, start=1)
    )
    in_turn({"the first night": first}, 1)
    return second


def second_night(title, sources, flags, rounds):
    """Runs the second night and its readers in turn, by each release."""
    folder, commands = inputs.scratch(), {}
    releases = {"then": inputs.released(STEP_IN_SQL), "now": TODAY}
    for name, release in releases.items():
        report = folder / name
        commands |= {
            ("run", name): after_a_first_night(release, sources, flags, report),
            ("summary", name): [*release, "summary", report],
            ("html", name): [*release, "html", report, "--out", folder / "page.html"],
        }
    found = in_turn(dict(sorted(commands.items(), key=lambda item: item[0][0] != "run")), rounds)
    print(f"\nCPU seconds for {title}\n{'':18}{STEP_IN_SQL:>9}{'now':>9}{'time':>8}{'MiB':>7}")
    for row, steps in ({step: [step] for step in NIGHT} | {"the night": NIGHT}).items():
        then, now = (sum(found[step, name].cpu_seconds for step in steps) for name in releases)
        mib = max(found[step, "now"].mib for step in steps)
        print(f"{row:18}{then:9.2f}{now:9.2f}{now / then:7.2f}x{mib:7.0f}", flush=True)


def night(rounds):
    """The two nights are different fleets, so nearly all drift is new or has ended."""
    sources = [inputs.fleet("uniform", PAIRS, seed) for seed in (1, 2)]
    for rules, flags in {"fleet_rules.json": USUAL_FLAGS, "no rules": ONE_LABEL}.items():
        second_night(
            f"a second night of {PAIRS:,} uniform devices, {rules}", sources, flags, rounds
        )


def tiny(rounds):
    """The step alone, on three nights of ten devices, in a process that has started up."""
    seconds = {}
    for name, source in {
        STEP_IN_SQL: inputs.release(STEP_IN_SQL),
        "now": inputs.HERE.parent.parent,
    }.items():
        command = [
            "env",
            f"PYTHONPATH={source}",
            *script("tiny_steps.py", inputs.scratch(), rounds),
        ]
        seconds[name] = float(subprocess.check_output(list(map(str, command))))
    then, now = seconds.values()
    print(f"\nSeconds for a tiny step: {STEP_IN_SQL} {then:.3f}, now {now:.3f}, {now / then:.2f}x")


def suggest(rounds):
    """Against the run with no rules, whose report it reads."""
    out = inputs.FOLDER / "out/report"
    room = inputs.kept("room.yaml", lambda path: path.write_text("max_fields: 10000"))
    fleets = {
        f"{PAIRS:,} {kind} pairs": inputs.fleet(kind, PAIRS) for kind in ("uniform", "ragged")
    }
    for name, source in (
        fleets | {"30 pairs of 3,000 readings": inputs.readings(30, 3000)}
    ).items():
        commands = {
            "run": [*TODAY, "run", source, "--rules", room, "--out", out, "--replace"],
            "suggest": [*TODAY, "suggest", out],
        }
        table(f"{name} with no rules", commands, rounds)


def drifted(rounds):
    """Each runs once."""
    sources = [inputs.all_drifted(number, PAIRS) for number in (1, 2)]
    second_night(f"{60 * PAIRS:,} deviations a night", sources, ["--label", "site=/site"], 1)


USUAL = (
    *(speed, baseline, options, streams, spellings, selectors, yaml, layers, peers, scale, others),
    *(envelopes, holding, pinned, secrets, suggest, history, night, tiny, drifted, endpoint),
)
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
