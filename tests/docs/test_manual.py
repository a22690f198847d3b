"""The manual's examples run, and show what they really print."""

import doctest
import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
import typer.main
from ruamel.yaml import YAML

import pipeline
from pipeline.cli import app
from pipeline.query.views import describe_views
from pipeline.rules.options import ArrayNaming, Expectation, Rules, Tolerance
from pipeline.rules.spellings import CompareAs, Default, Rewrite
from pipeline.rules.waivers import Waiver
from tests.support import ROOT, run_the_demo, write

PAGES = {path.name: path for path in [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]}


def text_of(page):
    return PAGES[page].read_text("utf-8")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text_of(page), re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """What `make demo` writes."""
    folder = tmp_path_factory.mktemp("demo")
    run_the_demo(folder / "report")
    return folder


@pytest.fixture
def _in_a_clone(demo):
    Path("data").symlink_to(ROOT / "data")
    shutil.copytree(demo, "build/demo", symlinks=True)


@pytest.mark.usefixtures("_in_a_clone")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "console") and page != "tutorial.md"]
)
def test_console_examples(cli, page):
    session = "".join(blocks(page, "console")).replace("\\\n", "")
    for example in re.split(r"^\$ twindiff ", session, flags=re.MULTILINE)[1:]:
        command, _, shown = example.partition("\n")
        outcome = cli(*shlex.split(command))
        assert outcome.code in (0, 3), outcome.err
        assert outcome.out.splitlines() == shown.splitlines(), command


@pytest.mark.usefixtures("_in_a_clone")
def test_python_examples():
    failed, attempted = doctest.testfile(str(PAGES["python.md"]), module_relative=False)
    assert (failed, attempted > 0) == (0, True)
    assert [name for name in pipeline.__all__ if f"`{name}`" not in text_of("python.md")] == []


@pytest.mark.parametrize("example", blocks("rules.md", "yaml"), ids=lambda text: text[:12])
def test_rules_examples(cli, example):
    rules = YAML(typ="safe").load(example)
    request = {side: rules.pop(side) for side in ("target", "observed")}
    files = (
        write("request.json", json.dumps(request, default=str)),
        write("rules.json", json.dumps(rules, default=str)),
    )
    flags = "--label", "model=/observed/model", "--run-date", "2026-03-01", "--json"
    outcome = cli("diff", files[0], "--rules", files[1], *flags)
    shown = re.findall(r"^# (.*)", example, re.MULTILINE)
    if outcome.code == 2:
        assert shown == [outcome.err.split(": ")[2]]
    else:
        rows = [f"{leaf['path']} {leaf['status']}" for leaf in outcome.json["leaves"]]
        assert shown in (rows, rows + ["conforms"] * outcome.json["conforms"])


def test_every_option_has_an_example():
    examples = "".join(blocks("rules.md", "yaml"))
    models = (Rules, Tolerance, Expectation, ArrayNaming, Waiver, CompareAs, Rewrite, Default)
    options = {one.alias or name for model in models for name, one in model.model_fields.items()}
    assert [name for name in options if f"{name}:" not in examples] == ["$schema"]


def test_every_command_flag_and_view_is_in_the_manual(cli):
    for name, command in typer.main.get_command(app).commands.items():
        section = text_of("commands.md").partition(f"## twindiff {name}\n")[2].partition("\n## ")[0]
        flags = [one.opts[0] for one in command.params if one.opts[0].startswith("--")]
        assert [word for word in (name, *flags) if word not in section] == []
        assert f"twindiff {name} " in cli(name, "--help").out.partition("Example")[2]
    assert [view for view in describe_views() if view not in text_of("report.md")] == []


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text_of(page)):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]
