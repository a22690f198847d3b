"""Damage costs the damaged record alone, or the run fails and says where."""

import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

import pipeline
from pipeline.read.files.formats import FORMATS
from pipeline.read.files.units import InputFile, Slice
from pipeline.read.layout import Envelope
from pipeline.read.records.addresses import WantedFields
from pipeline.support.errors import RecordError, TwindiffError
from pipeline.support.storage import Location
from tests.support import FAULTS, fleet, lines, pair, write

TRICKY = ["", "}", "{", '"', "\\", "]", ",", ":", '{"doc_id": 1}', "é"]


def compact(record):
    return json.dumps(record, ensure_ascii=False)


def pretty(record):
    return json.dumps(record, indent=2)


def as_yaml(record):
    return "- " + "\n  ".join(f"{key}: {compact(value)}" for key, value in record.items())


# The format, how a record is written, and what stands before, between and after the records.
LAYOUTS = {
    "jsonl": ("jsonl", compact, "", "\n", "\n"),
    "lines called json": ("json", compact, "", "\n", "\n"),
    "end to end": ("json", compact, "", "", ""),
    "indented": ("json", pretty, "", "\n", "\n"),
    "array": ("json", compact, "[", ",", "]"),
    "array of lines": ("json", compact, "[\n", ",\n", "\n]"),
    "indented array": ("json", pretty, "[\r\n", ",\r\n", "\r\n]"),
    "envelope": ("json", compact, '{"n": [1], "value": [', ",", '], "next": "]"}'),
    "indented envelope": ("json", pretty, '{\n"value": [\n', ",\n", "\n]\n}"),
    "yaml": ("yaml", as_yaml, "", "\n", "\n"),
}


def some_record(number, rng):
    side = {"s": rng.choice(TRICKY), "l": [{"k": rng.choice(TRICKY)}, [1, {}]], "n": 1.5}
    return pair(f"d{number}", side, {"o": {"p": None}})


def damage(text, rng):
    start = rng.randrange(1, len(text))
    return rng.choice(
        [
            text[:start],
            text[start:],
            text[:start] + text[start + rng.choice([1, 1, 5, 30]) :],
            text[:start] + rng.choice('"\\{}[],:x\0') + text[start:],
        ]
    )


def entries_of(format_name, content, envelope=None):
    location, format_ = Location.of(write("f", content)), FORMATS[format_name]
    file = InputFile(location, "f", 1, None, "f", format_, False, None, (), envelope=envelope)
    chunks = format_.read(Slice(file), WantedFields((), None))
    return [entry for chunk in chunks for _, entry in chunk.entries]


@pytest.mark.parametrize("layout", LAYOUTS)
@given(seed=st.integers(0, 2**32))
def test_every_other_record_is_read_or_the_file_fails(layout, seed):
    format_, spell, before, between, after = LAYOUTS[layout]
    rng = random.Random(seed)
    for _ in range(4 if layout == "yaml" else 25):
        records = [some_record(number, rng) for number in range(rng.randint(2, 5))]
        texts, hit = list(map(spell, records)), rng.randrange(len(records))
        texts[hit] = damage(texts[hit], rng)
        content = before + between.join(texts) + after
        try:
            entries = entries_of(
                format_, content, Envelope(("value",)) if "envelope" in layout else None
            )
        except (OSError, TwindiffError):
            assert layout != "jsonl"
            continue
        good = [one for one in entries if not isinstance(one, RecordError)]
        found = [{key: json.loads(bytes(value)) for key, value in one.items()} for one in good]
        others = records[:hit] + records[hit + 1 :]
        if layout == "yaml":
            # What is left of a record that lost its dash may be valid as a part of the one before.
            found, others = ([one.get("doc_id") for one in some] for some in (found, others))
        assert [one for one in others if one not in found] == [], content
        if layout != "yaml":
            assert len(entries) >= len(records), content


def test_a_cut_first_line(run):
    report = run(inputs=FAULTS / "first-line-cut.json")
    assert report.rows("documents", "doc_id") == [("b",), ("c",)]
    assert report.rejects() == [(1, None, "invalid_json")]


@pytest.mark.parametrize("line", [0, 1, 2])
def test_a_line_cut_anywhere_costs_the_same_under_either_name(line):
    texts = [compact(some_record(number, random.Random(number))) for number in range(3)]
    for end in range(1, len(texts[line])):
        content = lines([*texts[:line], texts[line][:end], *texts[line + 1 :]])
        are_bad = [isinstance(entry, RecordError) for entry in entries_of("json", content)]
        assert are_bad == [number == line for number in range(3)], content


def test_a_long_first_line_and_a_cut_later_one(run):
    records = [pair("long", {"v": "x" * 600_000}, {}), '{"doc_id": "cut', *fleet(2)]
    report = run(inputs=write("f.json", lines(records)))
    assert (report.counts["documents"], report.rejects()) == (3, [(2, None, "invalid_json")])


@pytest.mark.parametrize("layout", ["end to end", "indented", "array", "indented array"])
def test_a_failed_run_says_where(run, layout):
    _, spell, before, between, after = LAYOUTS[layout]
    texts = list(map(spell, fleet(5)))
    texts[2] = texts[2][:-8]
    with pytest.raises(pipeline.TransientError, match=r"f\.json: .*record 3\b"):
        run(inputs=write("f.json", before + between.join(texts) + after))


@pytest.mark.parametrize("layout", ["end to end", "indented", "array", "indented array"])
def test_damage_within_intact_brackets_is_one_reject(run, layout):
    _, spell, before, between, after = LAYOUTS[layout]
    texts = list(map(spell, fleet(5)))
    texts[2] = texts[2].replace("1", "one")
    report = run(inputs=write("f.json", before + between.join(texts) + after))
    assert (report.counts["documents"], report.rejects()) == (4, [(3, None, "invalid_json")])
