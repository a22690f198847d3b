import json
import shutil
import signal
import sys
from collections import defaultdict
from datetime import date
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, settings

import pipeline
from pipeline.cli import main
from pipeline.cli import run as run_command
from pipeline.support.workers import collect_garbage_seldom
from tests.support import IS_THOROUGH, Report, write_lines

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40 if IS_THOROUGH else 8,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "long", settings.get_profile("quick"), derandomize=False, max_examples=1000
)
settings.load_profile("quick")
collect_garbage_seldom()


def pytest_collection_modifyitems(config, items):
    """Of a test that is marked `sample(3)`, three cases run: the first, the middle and the last."""
    cases, left_out = defaultdict(list), []
    for item in items:
        if (mark := item.get_closest_marker("sample")) and not IS_THOROUGH:
            cases[item.function, *mark.args].append(item)
    for (_, count), like in cases.items():
        kept = {n * (len(like) - 1) // max(count - 1, 1) for n in range(count)}
        left_out += [item for number, item in enumerate(like) if number not in kept]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]


def pytest_terminal_summary(terminalreporter):
    if not IS_THOROUGH:
        terminalreporter.write_line(
            "The slowest tests ran some of their cases. For all: THOROUGH=1"
        )


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture(autouse=True)
def _in_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def _made():
    return {}


@pytest.fixture
def once(_made, tmp_path_factory):
    """Calls a function that fills the test's folder. Later tests get a copy, and its result."""

    def call(make):
        if make.__code__ in _made:
            result, kept = _made[make.__code__]
            shutil.copytree(kept, ".", symlinks=True, dirs_exist_ok=True)
        else:
            result, kept = _made[make.__code__] = make(), tmp_path_factory.mktemp("made") / "it"
            shutil.copytree(".", kept, symlinks=True)
        return result

    return call


@pytest.fixture
def cli(capsys, monkeypatch):
    """The real command, in this process, which spares each test a second of imports."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(pipeline.cli, "collect_garbage_seldom", lambda: None)
    monkeypatch.setattr(run_command, "become_a_worker", lambda _: None)

    def invoke(*arguments):
        monkeypatch.setattr(sys, "argv", ["twindiff", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        outcome = Outcome(stopped.value.code, *capsys.readouterr())
        assert "for its message and traceback" not in outcome.err
        return outcome

    return invoke


@pytest.fixture
def run():
    """Runs a job into `report`. Records, if given, are written to `fleet.jsonl` as its input."""

    def run_job(records=None, *, day=1, **settings):
        layout = {
            name: settings.pop(name) for name in pipeline.Layout.__annotations__ if name in settings
        }
        if records is not None:
            settings["inputs"] = write_lines("fleet.jsonl", records)
        settings = {"out": "report", "run_date": date(2026, 3, day)} | settings
        summary = pipeline.run(pipeline.Job(layout=pipeline.Layout(**layout), **settings))
        return Report(summary.report)

    return run_job
