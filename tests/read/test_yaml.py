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
        (f"---\n{GOOD}\n---\n{GOOD}", "invalid_record"),
        ("SECRET", "invalid_record"),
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
