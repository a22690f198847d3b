"""YAML files, under `--format yaml`."""

import pytest

import pipeline
from tests.support import write

GOOD = "{doc_id: good, target: {v: 1}, observed: {v: 1}}"
SWELLING = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


def test_values_are_those_of_yaml_1_2_with_numbers_as_written(run):
    text = """\
\ufeff# Oslo
- doc_id: 7
  target: &wanted {bar: 4.20, big: 9007199254740993, country: no, day: 2026-03-01, 80: ~}
  observed:
    <<: *wanted
    bar: "4.20"
"""
    report = run(inputs=write("in/a.yml", text.replace("\n", "\r\n")).parent, format="yaml")
    assert report.rows("leaves", "path, target_type, target_value, deviates") == [
        ("/80", "null", "null", False),
        ("/bar", "number", "4.20", True),
        ("/big", "number", "9007199254740993", False),
        ("/country", "string", "no", False),
        ("/day", "string", "2026-03-01", False),
    ]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("key: [SECRET", "invalid_json"),
        ("dns:\n- a\n- [SECRET", "invalid_json"),
        ("SECRET: 1\nSECRET: 2", "invalid_json"),
        ('key: "\\ud800"', "invalid_json"),
        ("SECRET", "invalid_record"),
        ('key: "\\U0011ffff"', "invalid_json"),
        ("%YAML 2.0\n---\nSECRET: 1", "invalid_json"),
        ("key: @SECRET", "invalid_json"),
        ("{SECRET: 1}: 2", "invalid_json"),
        ("key: " + "[" * 1000, "too_large"),
        (SWELLING, "too_large"),
        ("a: &a [*a]", "too_large"),
    ],
    ids=lambda value: value[:12],
)
def test_a_bad_file_is_a_reject(run, text, reason):
    report = run(inputs=[write("a.yaml", GOOD), write("b.yaml", text)], format="yaml")
    assert report.rejects() == [(1, None, reason)]
    assert "SECRET" not in str(report.rows("rejects"))


def test_a_damaged_list_fails_the_run(run):
    with pytest.raises(pipeline.UsageError, match=r"cannot tell the records .* apart: .*line 3"):
        run(inputs=write("a.yaml", f"# All\n- {GOOD[:-1]}\n- {GOOD}"), format="yaml")


def target_of(cli, text, *flags):
    """Returns each value as JSON would have it, and the warnings."""
    outcome = cli("diff", write("t.yaml", text), write("o.json", "{}"), "--json", *flags)
    quotes = {"string": '"'}
    return {
        leaf["path"]: "{0}{1}{0}".format(quotes.get(leaf["target_type"], ""), leaf["target_value"])
        for leaf in outcome.json["leaves"]
    }, outcome.err


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("v:\t1\t# tabs", "1"),
        ('v: "\\ud83d\\ude00"', '"😀"'),
        ("a: &x.y 5\nv: *x.y", "5"),
        ("a: &p old\nb: &p new\nv: *p", '"new"'),
        ("%YAML 1.3\n---\nv: +.5", "0.5"),
        ('a:\n  b: &b "é\n   x\n   y" # folded\nv: *b', '"é x y"'),
        ("a: &k v\n*k : 1\n~: 2\n: 3", "1"),
        ("v: !!str 12", '"12"'),
        ("v: !!int '12'", "12"),
        ("v: !<tag:yaml.org,2002:float> '1.50'", "1.50"),
        ("v: |\r\n  a\r\n  b\r\n", '"a\nb\n"'),
        ("---\nv:\n---\n", "null"),
        ("a: &a {v: 1}\nb: &b {v: 2}\n<<: [*a, *b]", "1"),
    ],
)
def test_what_yaml_allows_is_read_without_a_word(cli, text, value):
    found, warnings = target_of(cli, text)
    assert found["/v"] == value
    assert warnings == ""


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('v: "S3CR\nET"', "invalid indentation in multiline quoted scalar (line 2, column 1)"),
        ('v: "S3CR"# note', "separated from other tokens by whitespace (line 1, column 10)"),
    ],
)
def test_white_space_that_the_standard_demands_is_asked_for(cli, text, cause):
    refused = cli("diff", write("t.yaml", text), write("o.json", "{}"))
    assert refused.code == 2
    assert cause in refused.err
    assert "S3CR" not in refused.err


BY_VERSION = {
    "0640": ("416", "640"),
    "yes": ("true", '"yes"'),
    "OFF": ("false", '"OFF"'),
    "1_000": ("1000", '"1_000"'),
    "1_0.50": ("10.50", '"1_0.50"'),
    "0b101": ("5", '"0b101"'),
    "0o17": ('"0o17"', "15"),
    "089": ('"089"', "89"),
    "'on'": ('"on"', '"on"'),
    "12:30": ('"12:30"', '"12:30"'),
    "2026-03-01": ('"2026-03-01"', '"2026-03-01"'),
    "0x1F": ("31", "31"),
    "1e3": ("1e3", "1e3"),
}


@pytest.mark.parametrize(
    ("head", "flags", "column"),
    [
        ("", ["--yaml", "1.2"], 1),
        ("", ["--yaml", "1.1"], 0),
        ("%YAML 1.1\n---\n", [], 0),
        ("%YAML 1.2\n---\n", ["--yaml", "1.1"], 1),
    ],
)
def test_the_version_decides_what_plain_values_mean(cli, head, flags, column):
    text = head + "on:\n" + "".join(f"  - {written}\n" for written in BY_VERSION)
    found, warnings = target_of(cli, text, *flags)
    assert found == {f"/on/{n}": both[column] for n, both in enumerate(BY_VERSION.values())}
    assert warnings == ""


def test_with_no_version_it_is_1_2_and_the_values_that_differ_are_counted(cli):
    plain = {text: both[1] for text, both in BY_VERSION.items() if text not in ("0640", "089")}
    found, warnings = target_of(cli, "".join(f"k{n}: {text}\n" for n, text in enumerate(plain)))
    assert found == {f"/k{n}": value for n, value in enumerate(plain.values())}
    assert "reads 6 plain values differently" in warnings


@pytest.mark.parametrize("written", ["0755", "-012", "089", "007", "!!int 0755", "[1, 010]"])
def test_with_no_version_a_leading_zero_rejects_its_file(cli, run, written):
    write("in/good.yaml", GOOD)
    write("in/list.yaml", f"- doc_id: a\n  target: {{umask: {written}}}\n  observed: {{umask: 1}}")
    report = run(inputs="in", format="yaml")
    ((source, reason, message),) = report.rows("rejects", "source, reason, message")
    assert (source, reason) == ("in/list.yaml", "invalid_record")
    assert "--yaml 1.1" in message
    assert message.endswith("(line 2)")
    assert run(inputs="in", format="yaml", yaml="1.2").rejects() == []

    layer = "--layer", write("base.yml", f"umask: {written}")
    export = "--observed", write("export.jsonl", '{"doc_id": "a", "umask": 1}')
    refused = cli("run", *export, *layer, "--out", "layered")
    assert (refused.code, "--yaml 1.1" in refused.err) == (2, True)


def test_zeros_that_mean_one_thing_need_no_version(cli):
    text = "{a: 0, b: '0755', c: 0.5, d: 0x1F, e: 01.5, 007: 1, f: 2026-03-01, g: 08:30}"
    found, warnings = target_of(cli, text)
    assert found.keys() == {"/007", *(f"/{key}" for key in "abcdefg")}
    assert warnings == ""


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("!Ref vpc", "!GetAtt vpc"),
        ("!Ref vpc", "vpc"),
        ("!on", "!off"),
        ("!Join [a, b]", "!Split [a, b]"),
        ("!If {a: 1}", "{a: 1}"),
        ("{!a key: 1}", "{!b key: 1}"),
    ],
)
def test_an_unknown_tag_is_part_of_its_value(cli, one, other):
    files = [write(f"{n}.yaml", f"v: &v {text}\nw: *v") for n, text in enumerate((one, one, other))]
    same = cli("diff", files[0], files[1])
    assert (same.code, same.err) == (0, "")
    leaves = cli("diff", files[0], files[2], "--json").json["leaves"]
    assert {leaf["path"][:2] for leaf in leaves if leaf["deviates"]} == {"/v", "/w"}


def test_a_tag_moves_no_path_from_under_a_secret(cli):
    files = (
        write("t.yaml", "db: !Conn {psk: S3CR}\nkeys: !Set [S3CR]\npw: !S3CR"),
        write("o.yaml", "a: 1"),
    )
    rules = write("rules.yaml", "secret_fields: [/db/psk, /keys/0, /pw]")
    outcome = cli("diff", *files, "--rules", rules)
    assert all(path in outcome.out for path in ("/db/psk", "/keys/0", "/pw"))
    assert "S3CR" not in outcome.out + outcome.err


def test_a_mapping_merges_once(cli):
    anchors = "a: &a {mtu: 1500}\nb: &b {mtu: 9000, up: true}\n"
    found, _ = target_of(cli, anchors + "port: {<<: [*a, *b]}")
    assert (found["/port/mtu"], found["/port/up"]) == ("1500", "true")
    twice = write("twice.yaml", anchors + "port:\n  <<: *a\n  name: x\n  <<: *b")
    refused = cli("diff", twice, "o.json")
    assert (refused.code, "second <<; list both" in refused.err) == (2, True)


def test_a_run_warns_once_of_versions(cli, run):
    for name in "ab":
        for side in ("want", "have"):
            write(f"{side}/{name}.yaml", "lit: on\nkey: !vault |\n  xyz\npw: !S3CR\nto: !Ref [b]")
    (versions,) = run(target="want", observed="have", id_from_path=True).warnings
    assert "reads 4 plain values differently" in versions
    assert "want/a.yaml:1" in versions

    job = "{target: want, observed: have, id_from_path: true, out: report, yaml: 1.1}"
    assert "plain value" not in cli("run", "--job", write("job.yaml", job)).err
    assert cli("run", "--job", "job.yaml", "--yaml", "2").code == 2


def test_numbers_in_a_rules_file_may_have_underscores(cli):
    rules = write("r.yaml", "tolerances:\t[{field: /v, tolerance_abs: 1_000}]\nmax_fields: 0x10")
    request = write("q.json", '{"target": {"v": 0}, "observed": {"v": 1000}}')
    assert cli("diff", request, "--rules", rules).code == 0
