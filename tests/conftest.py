import json
import signal
import sys
from datetime import date
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, settings

import pipeline
from pipeline.cli import main
from pipeline.cli import run as run_command
from tests.support import Report, write_lines

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "long", settings.get_profile("quick"), derandomize=False, max_examples=1000
)
settings.load_profile("quick")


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


@pytest.fixture
def cli(capsys, monkeypatch):
    """The real command, in this process, which spares each test a second of imports."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(run_command, "become_a_worker", lambda: None)

    def invoke(*arguments):
        monkeypatch.setattr(sys, "argv", ["twindiff", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        outcome = Outcome(stopped.value.code, *capsys.readouterr())
        assert "TWINDIFF_DEBUG" not in outcome.err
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
