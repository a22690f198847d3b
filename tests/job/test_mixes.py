"""What holds whatever options are mixed. A new option gets a line in `draw`."""

import json
import os
import random
import re
from pathlib import Path
from typing import NamedTuple

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.job.test_secrets import everything_in
from tests.support import write, write_lines

FORMS = ("pairs", "feeds", "preset", "layers", "peers")
SEEDS = range(int(os.environ.get("MIXES", 15)))
SITES = ("Oslo", "Bergen")
DAYS = ("2026-01-15", "2026-03-01", "2026-03-02")
STRICT = [f"--max-{name}=0" for name in ("nonconforming", "rejects", "absent", "untargeted")]
FIGURES = ("documents", "conforming", "seen", "seen_conforming_share", "silent", "rejects")

SECRETS = ["/wifi/psk", "**/token", "/env/DB_PASS/value", "/keys"]
SHAPES = [
    {"wifi": {"psk": "S3CR", "ssid": "plant"}},
    {"wifi": [{"name": "Main", "psk": "S3CR"}, {"name": "Main", "psk": "S3CR"}, {"psk": "S3CR"}]},
    {"wifi": "psk=S3CR"},
    {"wifi": ["psk=S3CR"]},
    {"wifi": {"psk": {"old": ["S3CR"]}}},
    {"env": [{"name": "DB_PASS", "value": "S3CR"}, {"name": "TZ", "value": "UTC"}]},
    {"env": json.dumps([{"name": "DB_PASS", "value": "S3CR"}])},
    {"keys": ["S3CR-a", "S3CR-b"]},
    {"keys": [{"name": "S3CR-a"}]},
    {"applied": json.dumps({"db": [{"token": "S3CR"}]})},
    {"log": [json.dumps({"token": "S3CR"})]},
]
ARRAYS = [
    *({"field": field, "key": "name"} for field in ("/wifi", "/env", "/keys")),
    *({"field": field, "unordered": True} for field in ("/wifi", "/keys", "/log")),
    {"field": "/wifi", "key": "name", "lone": True, "ordered": True},
    {"field": "/env", "lone": True},
]
OPTIONS = {
    "case_insensitive_strings": True,
    "null_is_absent": True,
    "allow_unexpected": "members",
    "default_tolerance_ratio": 0.01,
}
POLICY = {
    "case_insensitive_fields": ["**/name"],
    "empty_equals_absent": ["/*"],
    "forbid_unexpected": ["/env/*"],
    "critical_fields": ["/rpm"],
    "ignore_fields": ["**/ssid"],
    "numeric_strings": ["/rpm"],
    "expect": [{"field": "**/psk", "matches": "S3CR.*"}, {"field": "/rp", "present": False}],
    "json_strings": ["/env", "/applied", "/log/*"],
    "compare_as": [{"field": "/rpm", "as": "quantity"}, {"field": "**/name", "as": "text"}],
    "rewrites": [
        {"field": "/env/*/name", "match": "^DB_", "to": "DATABASE_"},
        {"field": "/keys/*", "match": "S3CR-a", "to": "S3CR-c"},
    ],
    "defaults": [{"field": "/rpm", "value": 900}, {"field": "/wifi/psk", "value": "S3CR"}],
    "waivers": [{"fields": ["/note"], "until": "2026-03-04", "reason": "known"}],
}


class Night(NamedTuple):
    arguments: list
    is_faultless: bool
    """Whether every known device reported, has a target, and meets it."""


def some(rng, things, chance=0.4):
    return [thing for thing in things if rng.random() < chance]


def draw_rules(rng):
    rules = dict(some(rng, (OPTIONS | POLICY).items())) | {"arrays": some(rng, ARRAYS)}
    if rules.get("expect"):
        rules["expect"] = [
            rules["expect"][0] | {"field": "/wifi/*/psk"},
            *some(rng, rules["expect"][1:]),
        ]
    for_all = some(rng, SECRETS, 0.6)
    override = {"when": {"model": "AP"}, "arrays": some(rng, ARRAYS, 0.2)}
    override["secret_fields"] = [pattern for pattern in SECRETS if pattern not in for_all]
    return rules | {"secret_fields": for_all, "overrides": [override]}


def inputs_of(form, night, records, targets):
    source = write_lines(f"in/{night}.jsonl", records)
    observed = "--observed", source, "--observed-at=/state"
    if form == "feeds":
        return "--target", write_lines("in/targets.jsonl", targets), "--target-at=/state", *observed
    if form == "layers":
        for record in filter(lambda record: record["state"], targets):
            write(f"in/{night}/{record['doc_id']}.json", json.dumps(record["state"]))
        return f"--layer={write('in/base.yaml', '')}", f"--layer=in/{night}/{{id}}.json", *observed
    return {
        "pairs": [source],
        "preset": [source, "--preset=aws-shadow", "--id-at=/doc_id"],
        "peers": [*observed, "--label=group=/tags/group", "--peers-by=group", "--agreement=60%"],
    }[form]


def draw(rng, form):
    """Yields the nights of a fleet whose devices all have a `site`, and the same `fleet`."""
    # Under peers, five sound devices outvote the three that may be in trouble.
    count, sound = (8, 5) if form == "peers" else (5, 1)
    ids = [f"d{number}" for number in range(count)]
    labels = {one: {"site": SITES[n % 2], "fleet": "all"} for n, one in enumerate(ids)}
    has_inventory = rng.random() < 0.4
    flags = [f"--label={name}=/tags/{name}" for name in ("site", "fleet", "model")]
    flags += ["--rules", write("in/rules.json", json.dumps(draw_rules(rng)))]
    flags += some(rng, ["--only-deviations"])
    side = {"pairs": "/observed", "preset": "/state/reported"}.get(form, "/state")
    flags += some(rng, [f"--label=wifi={side}/wifi", f"--label=state={side}"])
    if has_inventory:
        rows = "".join(f"{one},{labels[one]['site']},all\n" for one in ids)
        flags += ["--inventory", write("in/list.csv", f"id,site,fleet\n{rows}")]
    for night in range(len(DAYS)):
        targets, records, is_faultless = [], [], True
        troubles = some(
            rng, ["drift", "silent", "absent", "untargeted", "bad", "cut", "twice"], 0.2
        )
        for number, doc_id in enumerate(ids):
            trouble = rng.choice([None, *troubles]) if number >= sound else None
            if (trouble, form) in (("silent", "layers"), ("silent", "peers")):
                trouble = "absent"
            if form != "peers" or not number:
                usual = {"rpm": 900} | rng.choice(SHAPES) | rng.choice(SHAPES)
            observed = {"rpm": 5} | rng.choice(SHAPES) if trouble == "drift" else usual
            tags = labels[doc_id] | dict(some(rng, [("model", "AP")], 0.7))
            tags |= {} if trouble == "untargeted" else {"group": "g"}
            target = {} if trouble == "untargeted" else usual
            observed = {"silent": {}, "bad": f"[{json.dumps(observed)}"}.get(trouble, observed)
            record = {"doc_id": doc_id, "tags": tags}
            if form == "preset":
                record |= {"state": {"desired": target, "reported": observed}}
            elif form == "pairs":
                record |= {"target": target, "observed": observed, "arrays": some(rng, ARRAYS, 0.1)}
            else:
                targets += [record | {"state": target}] if trouble != "absent" else []
                record |= {"state": observed}
            if trouble == "cut":
                records.append(json.dumps(record)[:-3])
            elif trouble != "absent" and (trouble, form) != ("silent", "feeds"):
                records += [record] * (2 if trouble == "twice" else 1)
            # An expectation is a target too, and only an inventory knows an absent device.
            is_faultless &= trouble in (None, "untargeted") or (
                trouble == "absent" and not has_inventory
            )
        yield Night([*inputs_of(form, night, records, targets), *flags], is_faultless)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.sample(2)
def test_any_mix_of_options(cli, seed):
    rng, said = random.Random(seed), []

    def ask(*arguments, codes=(0,)):
        said.append(outcome := cli(*arguments))
        assert outcome.code in codes, outcome.err
        return outcome

    def gate(*flags):
        return ask("check", "out/report", "--run-date", "latest", *flags, codes=(0, 2, 3)).code

    def rows(query):
        return ask("query", "out/report", query, "--format", "json").json

    Path("out").mkdir()
    for day, night in zip(DAYS, draw(rng, FORMS[seed % len(FORMS)]), strict=True):
        to = "--out", "out/report", "--run-date", day, "--metrics", "out/metrics.prom"
        ask("run", *night.arguments, *to)
        verdict = gate(*STRICT)
        if verdict == 0:
            unjudged = "FROM documents WHERE presence <> 'compared' OR deviations > 0"
            assert night.is_faultless
            assert rows(f"FROM ({unjudged}) WHERE run_date = '{day}'") == []
        else:
            assert {gate(*STRICT, "--where", f"site={site}") for site in SITES} != {0}
        assert gate(*STRICT, "--where", "fleet=all") == verdict
    limits = [limit.replace("0", rng.choice(["1", "15%", "20%", "40%"])) for limit in STRICT]
    limits += ["--severity=critical", "--min-documents=4", "--grace=2"]
    limits = [*some(rng, limits, 0.7), "--json"]
    whole, chosen = (
        cli("check", "out/report", "--run-date=latest", *limits, *where).json
        for where in ([], ["--where=fleet=all"])
    )
    assert chosen == whole

    summary = ask("summary", "out/report", "--format", "json").json
    (run,) = rows(f"FROM runs WHERE run_date = '{DAYS[-1]}'")
    families = text_string_to_metric_families(Path("out/metrics.prom").read_text())
    metrics = {one.name.removeprefix("twindiff_"): one.samples[0].value for one in families}
    for figures in (run, metrics):
        assert {name: figures[name] for name in FIGURES} == {
            name: summary[name] for name in FIGURES
        }
    assert (run["waived"], metrics["untargeted"]) == (summary["waived"], summary["untargeted"])
    ask("html", "out/report", "--out", "out/page.html")
    page = Path("out/page.html").read_text()
    assert re.search(rf">{summary['conforming']} of {summary['seen']} devices? seen<", page)
    assert f"Rejects <b>{summary['rejects']}</b>" in page

    ask("run", *night.arguments, "--out", "out/report", "--dry-run", "--json")
    ask("show", "out/report", "d1", "--json", codes=(0, 2))
    problems = ask("problems", "out/report", "--format", "json").json
    assert problems[:8] == summary["problems"]
    assert problems == ask("problems", "out/report", "--where=fleet=all", "--format=json").json
    assert f"Problems <b>{sum(row['devices'] > 0 for row in problems)}</b>" in page
    for row in problems[:2]:
        ask("problems", "out/report", row["problem_id"], "--format", "csv")
    ask("suggest", "out/report")
    everything = everything_in("out") + "".join(outcome.out + outcome.err for outcome in said)
    assert re.findall(r"(?i).{0,80}s3cr.{0,20}", everything) == []
