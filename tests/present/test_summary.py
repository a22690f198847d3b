"""`summary`, `show`, and `check` by severity and by owner."""

import re

import pytest

from tests.support import FAULTS, fleet, pair, write_lines

RULES = {
    "tolerances": [{"field": "/bar", "tolerance_abs": 0.1, "unit": "bar"}],
    "critical_fields": ["/bar"],
    "minor_fields": ["/name"],
    "waivers": [{"ids": ["p3"], "until": "2026-03-08", "reason": "new seals"}],
}
LATEST = ("--run-date", "latest")


@pytest.fixture
def nights(once, run):
    """Oslo has the even pumps. On the second night they go back, and p1 and p2 say nothing."""
    target = {"fw": "2.0", "bar": 4, "name": "a"}
    targets = write_lines("t.jsonl", ({"doc_id": f"p{n}"} | target for n in range(40)))
    faults = {
        1: {1: {"bar": 5}, 5: {"name": "b"}, 7: {"bar": 9}},
        2: {n: {"fw": "1.9"} for n in range(0, 40, 2)}
        | {3: {"bar": 9}, 5: {"name": "b"}, 9: {"bar": 7}},
    }

    def run_nights():
        for day, silent in ((1, ()), (2, (1, 2))):
            observed = (
                {
                    "doc_id": f"p{n}",
                    "site": ["Oslo", "Lyon"][n % 2],
                    "state": target | faults[day].get(n, {}),
                }
                for n in range(40)
                if n not in silent
            )
            feeds = {"target": targets, "observed": write_lines("o.jsonl", observed)}
            run(**feeds, observed_at="/state", labels={"site": "/site"}, rules=RULES, day=day)

    once(run_nights)


def without_ids(text):
    return re.sub(r"P[0-9]{6}-[0-9a-f-]+", "ID", text).splitlines()


def test_summary(cli, nights):
    assert without_ids(cli("summary", "report").out) == [
        "Fleet drift on 2026-03-02",
        "Devices: 17 conforming (44.7% of the 38 judged), 21 drifting, 2 not judged (2 silent).",
        "Of those not judged, 1 had drift when last seen.",
        "Problems: 4 open (1 new).",
        "Leaves: 20 new, 1 old, 1 fixed, 1 unknown, 1 waived.",
        "",
        "1. ID [critical, 1 joined, 1 no longer affected] p9 has 7 at /bar, not 4, since 03-01:"
        " 3 bar over, 30 times what is allowed.",
        "2. ID [critical, 1 not seen] p1 has 5 at /bar, not 4, since 03-01 or earlier:"
        " 1 bar over, 10 times what is allowed.",
        '3. ID [major, new] 19 devices, all with site Oslo, have "1.9" at /fw, not "2.0",'
        " since 03-02.",
        '4. ID [minor] p5 has "b" at /name, not "a", since 03-01 or earlier.',
        "",
        "A waiver of 1 leaf ends on 2026-03-08: new seals",
        "The history starts on 2026-03-01; earlier dates were never run, or were pruned.",
    ]


def test_one_owners_part_has_its_silent_devices_too(cli, nights):
    found = cli("summary", "report", "--where", "site=Lyon", "--format", "json").json
    assert [found[name] for name in ("documents", "seen", "silent", "new")] == [20, 19, 1, 1]
    assert {path for one in found["problems"] for path in one["paths"]} >= {"/bar", "/name"}
    both = cli(
        "summary", "report", "--where", "site=Lyon", "--where", "site=Oslo", "--format", "json"
    )
    assert both.json["documents"] == 40


@pytest.mark.parametrize("command", [["summary"], ["html", "--out", "p.html"], ["check", *LATEST]])
@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("site=oslo", "site has values such as Lyon, Oslo"),
        ("town=Oslo", "its labels are site"),
        ("Oslo", "NAME=VALUE"),
    ],
)
def test_a_label_that_no_device_has_is_not_all_well(cli, nights, command, where, message):
    outcome = cli(*command, "report", "--where", where)
    assert outcome.code == 2
    assert message in outcome.err


def test_where_says_that_no_device_has_a_label(cli, run):
    run(fleet(2))
    outcome = cli("summary", "report", "--where", "site=Oslo")
    assert outcome.code == 2
    assert "matches --where; none has a label" in outcome.err


@pytest.mark.parametrize(
    ("flags", "count"),
    [
        ([], 23),
        (["--severity", "critical"], 1 + 2),
        (["--severity", "critical", "--max-absent", 2], 1),
        (["--severity", "major", "--max-absent", 2], 20),
        (["--severity", "minor", "--max-absent", 2], 21),
        (["--severity", "major", "--where", "site=Lyon"], 1 + 1),
        (["--where", "site=Lyon", "--max-absent", 1], 2),
    ],
)
def test_the_gate_by_severity_and_by_owner(cli, nights, flags, count):
    passing = cli("check", "report", *LATEST, *flags, "--max-nonconforming", count, "--json")
    assert passing.code == 0
    assert passing.json["passed"]
    assert passing.json["limits"][0]["count"] == count
    assert cli("check", "report", *LATEST, *flags, "--max-nonconforming", count - 1).code == 3


def test_show(cli, nights):
    assert without_ids(cli("show", "report", "p1").out)[:7] == [
        "p1, site=Lyon",
        "Last seen on 2026-03-01; silent on 2026-03-02, with 1 open deviation.",
        "",
        "Open deviations",
        "path  severity  wanted  observed  delta  allowed  unit  since                  problem",
        "----  --------  ------  --------  -----  -------  ----  ---------------------  "
        + 12 * "-",
        "/bar  critical  4       5         1      0.1      bar   2026-03-01 or earlier  ID",
    ]
    assert [row["waiver"] for row in cli("show", "report", "p3", "--json").json["waived"]] == [
        "new seals"
    ]
    (episode,) = cli("show", "report", "p7", "--json").json["episodes"]
    assert [episode[name] for name in ("path", "opened", "closed")] == [
        "/bar",
        "2026-03-01",
        "2026-03-02",
    ]
    assert cli("show", "report", "p77").code == 2


def test_a_returning_devices_drift_is_old(cli, run):
    folder = FAULTS / "silent"
    for day, night in enumerate(["night1", "night2", "night1"], start=1):
        run(target=folder / "target.jsonl", observed=folder / f"{night}.jsonl", day=day)
    query = "SELECT change FROM drift_changes WHERE path = '/telnet' ORDER BY run_date"
    assert cli("query", "report", query, "--format", "csv").out.split()[1:] == [
        "new",
        "unknown",
        "persisting",
    ]
    assert cli("show", "report", "b", "--json").json["deviations"][0]["since"] == "2026-03-01"


@pytest.mark.parametrize(
    ("target", "observed", "words"),
    [
        (4, 4.20001, "0.20001 over, just over what is allowed"),
        ({"a": 1}, None, "has null at /v, not an object"),
        (4, 12104, "12,100 over, 60,500 times"),
        ("a b", "a\u00a0b", r'"a\xa0b" at /v, not "a b"'),
        ("می\u200cشود", "東京\u3000駅", '"東京\u3000駅" at /v, not "می\u200cشود"'),
        ("می\u200cشود", "میشود", r'not "می\u200cشود"'),
        ("x" * 200 + "A", "x" * 200 + "B", 'xB" at /v, not "…xxx'),
    ],
)
def test_figures_and_values_do_not_mislead(cli, run, target, observed, words):
    run(
        [pair("d", {"v": target}, {"v": observed})],
        rules={"tolerances": [{"field": "/v", "tolerance_abs": 0.2}]},
    )
    assert words in cli("summary", "report").out


def test_text_from_devices_stays_text(cli, run):
    text = "@here `[x](y)`\n# \x1b[2J' $date $id"
    run([*fleet(1), pair(text, {text: 1}, {text: text}, site=text)], labels={"site": "/site"})
    assert (
        r"``@here `[x](y)`\n# \x1b[2J' $date $id`` has"
        in cli("summary", "report", "--format", "markdown").out
    )
    for arguments in (
        ["summary", "report"],
        ["show", "report", text],
        ["show", "report", text, "--json"],
    ):
        code, printed, _ = cli(*arguments)
        assert code == 0
        assert "\x1b" not in printed
        assert "\n#" not in printed
