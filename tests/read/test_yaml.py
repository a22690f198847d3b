"""YAML files, under `--format yaml`."""

import pytest

import pipeline
from tests.support import write

pytestmark = pytest.mark.without_history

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
        (f"---\n{GOOD}\n---\n{GOOD}", "invalid_record"),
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
        ('a:\n  b: &b "é\n  x\ny"# as most parsers allow\nv: *b', '"é x y"'),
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
    ("head", "flags", "column", "warns"),
    [
        ("", [], 1, True),
        ("", ["--yaml", "1.2"], 1, False),
        ("", ["--yaml", "1.1"], 0, False),
        ("%YAML 1.1\n---\n", [], 0, False),
        ("%YAML 1.2\n---\n", ["--yaml", "1.1"], 1, False),
    ],
)
def test_the_version_decides_what_plain_values_mean(cli, head, flags, column, warns):
    text = head + "on:\n" + "".join(f"  - {written}\n" for written in BY_VERSION)
    found, warnings = target_of(cli, text, *flags)
    assert found == {f"/on/{n}": both[column] for n, both in enumerate(BY_VERSION.values())}
    assert ("reads 8 plain values differently" in warnings) == warns


def test_a_run_warns_once_of_versions_and_of_tags(cli, run):
    for name in "ab":
        write(f"want/{name}.yaml", "lit: on\nkey: !vault |\n  xyz\npw: !S3CR\nto: !Ref [b]")
    feeds = {"target": "want", "observed": "want", "id_from_path": True}
    versions, tags = run(**feeds).warnings
    assert "reads 4 plain values differently" in versions
    assert "want/a.yaml:1" in versions
    assert tags.endswith(": !vault, one with no value, !Ref")

    job = "{target: want, observed: want, id_from_path: true, out: report, yaml: 1.1}"
    assert "plain value" not in cli("run", "--job", write("job.yaml", job)).err
    assert cli("run", "--job", "job.yaml", "--yaml", "2").code == 2


def test_numbers_in_a_rules_file_may_have_underscores(cli):
    rules = write("r.yaml", "tolerances:\t[{field: /v, tolerance_abs: 1_000}]\nmax_fields: 0x10")
    request = write("q.json", '{"target": {"v": 0}, "observed": {"v": 1000}}')
    assert cli("diff", request, "--rules", rules).code == 0
