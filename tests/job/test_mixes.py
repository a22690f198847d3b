"""What holds whatever options are mixed. A new option gets a line in `draw`."""

import json
import os
import random
import re
from datetime import date
from pathlib import Path
from typing import NamedTuple

import pytest
from prometheus_client.parser import text_string_to_metric_families

from pipeline.support.formatting import format_count
from tests.secrets.test_secrets import everything_in
from tests.support import write, write_lines

FORMS = ("pairs", "feeds", "preset", "layers", "peers")
SEEDS = range(int(os.environ.get("MIXES", 15)))
SITES = ("Oslo", "Bergen")
DAYS = ("2026-01-15", "2026-03-01", "2026-03-02", "2026-03-03")
STRICT = [f"--max-{name}=0" for name in ("nonconforming", "rejects", "absent", "untargeted")]
COUNTS = ("conforming", "drifting", "not_judged")
FIGURES = (*COUNTS, "judged", "documents", "seen", "seen_conforming_share", "silent")
TROUBLES = ("drift", "silent", "absent", "left", "untargeted", "bad", "cut", "twice", "conflicting")

SECRETS = ["/wifi/psk", "/radio/ieee:psk", "**/token", "/env/DB_PASS/value", "/keys"]
SHAPES = [
    {"wifi": {"psk": "S3CR", "ssid": "plant"}},
    {"wifi": [{"name": "Main", "psk": "S3CR"}, {"name": "Main", "psk": "S3CR"}, {"psk": "S3CR"}]},
    {"wifi": "psk=S3CR"},
    {"radio": {"ieee:psk": "S3CR"}},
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
        {"field": "/*", "keys": True, "match": "^[a-z]+:", "to": ""},
    ],
    "defaults": [{"field": "/rpm", "value": 900}, {"field": "/wifi/psk", "value": "S3CR"}],
    "waivers": [{"fields": ["/note"], "until": "2026-03-04", "reason": "known"}],
}


class Night(NamedTuple):
    arguments: list
    presence: dict
    """For each known device: what `sightings` may say of it."""
    drifting: set
    """The devices that were made to drift."""


def some(rng, things, chance=0.4):
    return [thing for thing in things if rng.random() < chance]


def draw_rules(rng, form):
    arrays = [entry | {"ordered": False} for entry in ARRAYS] if form == "peers" else ARRAYS
    rules = dict(some(rng, (OPTIONS | POLICY).items())) | {"arrays": some(rng, arrays)}
    if rules.get("expect"):
        rules["expect"] = [
            rules["expect"][0] | {"field": "/wifi/*/psk"},
            *some(rng, rules["expect"][1:]),
        ]
    for_all = some(rng, SECRETS, 0.6)
    override = {"when": {"model": "AP"}, "arrays": some(rng, arrays, 0.2)}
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


def draw(rng, form, last_reported):
    """Yields the nights of a fleet whose devices all have a `site`, and the same `fleet`.

    After each night, the caller brings `last_reported` up to date.
    """
    # Under peers, five sound devices outvote the three that may be in trouble.
    count, sound = (8, 5) if form == "peers" else (5, 1)
    ids = [f"d{number}" for number in range(count)]
    labels = {one: {"site": SITES[n % 2], "fleet": "all"} for n, one in enumerate(ids)}
    has_inventory = rng.random() < 0.4
    flags = [f"--label={name}=/tags/{name}" for name in ("site", "fleet", "model")]
    flags += ["--rules", write("in/rules.json", json.dumps(draw_rules(rng, form)))]
    flags += some(rng, ["--only-deviations"])
    side = {"pairs": "/observed", "preset": "/state/reported"}.get(form, "/state")
    flags += some(rng, [f"--label=wifi={side}/wifi", f"--label=state={side}"])
    flags += ["--inventory", "in/list.csv"] if has_inventory else []
    for night, day in enumerate(map(date.fromisoformat, DAYS)):
        targets, records, listed, presence, drifting = [], [], [], {}, set()
        troubles = some(rng, TROUBLES, rng.choice([0.1, 0.5]))
        for number, doc_id in enumerate(ids):
            trouble = rng.choice([None, *troubles]) if number >= sound else None
            if form != "peers" or not number:
                usual = {"rpm": 900} | rng.choice(SHAPES) | rng.choice(SHAPES)
            observed = {"rpm": 5} | rng.choice(SHAPES) if trouble == "drift" else usual
            tags = labels[doc_id] | dict(some(rng, [("model", "AP")], 0.7 if number else 1))
            tags |= {} if trouble == "untargeted" else {"group": "g"}
            target = {} if trouble == "untargeted" else usual
            observed = {"silent": {}, "bad": f"[{json.dumps(observed)}"}.get(trouble, observed)
            record = {"doc_id": doc_id, "tags": tags}
            if form == "preset":
                record |= {"state": {"desired": target, "reported": observed}}
            elif form == "pairs":
                record |= {"target": target, "observed": observed, "arrays": some(rng, ARRAYS, 0.1)}
            else:
                targets += [record | {"state": target}] if trouble not in ("absent", "left") else []
                record |= {"state": observed}
            if trouble == "cut":
                records.append(json.dumps(record)[:-3])
            elif trouble not in ("absent", "left") and (trouble, form) != ("silent", "feeds"):
                records += [record] * (2 if trouble == "twice" else 1)
            if trouble == "conflicting":
                records.append(record | {"tags": tags | {"model": "other"}})
            listed += [f"{doc_id},{tags['site']},all\n"] if trouble != "left" else []
            drifting |= {doc_id} if trouble == "drift" else set()

            if trouble in ("absent", "left", "cut"):
                has_a_target = (trouble, form) == ("cut", "feeds")
                if has_a_target or (has_inventory and trouble != "left"):
                    presence[doc_id] = {"silent"}
                elif not has_inventory and (day - last_reported.get(doc_id, date.min)).days <= 30:
                    presence[doc_id] = {"absent"}
            elif trouble in ("bad", "conflicting", "silent"):
                presence[doc_id] = {"silent" if trouble == "silent" else "rejected"}
            else:
                # An expectation is a target too.
                presence[doc_id] = {"compared", trouble} & {"compared", "untargeted"}
            if record.get("arrays") and trouble not in ("absent", "left", "cut"):
                # They may move a guarded path.
                presence[doc_id].add("rejected")
        write("in/list.csv", "".join(["id,site,fleet\n", *listed]))
        yield Night([*inputs_of(form, night, records, targets), *flags], presence, drifting)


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
    seen_before, last_reported = set(), {}
    for day, night in zip(DAYS, draw(rng, FORMS[seed % len(FORMS)], last_reported), strict=True):
        to = "--out", "out/report", "--run-date", day, "--metrics", "out/metrics.prom"
        tried = ask("run", *night.arguments, *to, "--dry-run", "--json").json
        ran = ask("run", *night.arguments, *to, "--json")

        tonight = f"WHERE run_date = '{day}'"
        found = {row["doc_id"]: row["presence"] for row in rows(f"FROM sightings {tonight}")}
        assert found.keys() == night.presence.keys()
        assert all(found[doc_id] in night.presence[doc_id] for doc_id in found)
        judged = {doc_id for doc_id in found if found[doc_id] == "compared"}
        drifting = {row["doc_id"] for row in rows(f"FROM deviations {tonight}")}
        assert night.drifting & judged <= drifting <= judged
        # Without the label `model`, a device may have other arrays, and so other paths.
        unproven = rows(f"FROM open_drift WHERE last_seen < '{day}'")
        unproven = [row for row in unproven if row["doc_id"] in judged]
        assert all(row["expected"] or "model" not in row["labels"] for row in unproven)
        drifting |= {row["doc_id"] for row in unproven}
        counts = [len(judged - drifting), len(drifting), len(found) - len(judged)]

        summary = ask("summary", "out/report", "--format", "json").json
        (run,) = rows(f"FROM runs {tonight}")
        families = text_string_to_metric_families(Path("out/metrics.prom").read_text())
        metrics = {one.name.removeprefix("twindiff_"): one.samples[0].value for one in families}
        checked = ask("check", "out/report", "--run-date", day, "--json", codes=(0, 3))
        assert [summary[name] for name in COUNTS] == counts
        for figures in (run, metrics, ran.json, tried, checked.json):
            assert [figures[name] for name in FIGURES] == [summary[name] for name in FIGURES]
        assert run["rejects"] == metrics["rejects"] == summary["rejects"]
        in_words = re.compile(r"(\d+) conforming.* (\d+) drifting, (\d+) not judged")
        for text in (ran.err, ask("summary", "out/report").out):
            assert list(map(int, in_words.search(text).groups())) == counts
        ask("html", "out/report", "--out", "out/page.html")
        page = Path("out/page.html").read_text()
        assert list(map(int, re.findall(r" <b[^>]*>(\d+)</b>", page)[:3])) == counts

        is_fine = counts[1:] == [0, 0] and not summary["rejects"]
        assert checked.code == gate("--where", "fleet=all") == (0 if is_fine else 3)
        # After the long gap, `--max-absent` also counts the devices that are no longer known.
        has_lost_some = (
            day == DAYS[1] and "--inventory" not in night.arguments and seen_before - found.keys()
        )
        assert gate(*STRICT) == (3 if has_lost_some else checked.code)
        seen_before = {doc_id for doc_id in found if found[doc_id] in ("compared", "untargeted")}
        last_reported |= dict.fromkeys(seen_before, date.fromisoformat(day))
        assert is_fine or {gate("--where", f"site={site}") for site in SITES} != {0}
    limits = [limit.replace("0", rng.choice(["1", "15%", "20%", "40%"])) for limit in STRICT]
    limits += [
        rng.choice(["--severity=critical", "--severity=major"]),
        "--min-documents=4",
        "--grace=2",
    ]
    limits = [*some(rng, limits, 0.7), "--json"]
    whole, chosen = (
        cli("check", "out/report", "--run-date=latest", *limits, *where)
        for where in ([], ["--where=fleet=all"])
    )
    assert chosen == whole
    assert (run["waived"], metrics["untargeted"]) == (summary["waived"], summary["untargeted"])
    has_rejects = f">{format_count(summary['rejects'], 'record')}</a> could not be compared" in page
    assert has_rejects == (summary["rejects"] > 0)

    ask("show", "out/report", "d1", "--json", codes=(0, 2))
    problems = ask("problems", "out/report", "--format", "json").json
    assert problems[:8] == summary["problems"]
    assert problems == ask("problems", "out/report", "--where=fleet=all", "--format=json").json
    assert f"Problems <small>{sum(row['devices'] > 0 for row in problems)} open" in page
    for row in problems[:2]:
        ask("problems", "out/report", row["problem_id"], "--format", "csv")
    ask("suggest", "out/report")
    everything = everything_in("out") + "".join(outcome.out + outcome.err for outcome in said)
    assert re.findall(r"(?i).{0,80}s3cr.{0,20}", everything) == []
