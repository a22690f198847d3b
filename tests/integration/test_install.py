"""The package away from its checkout, with none of its dev dependencies."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, SAMPLES


def call(*command):
    return subprocess.run(
        list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def wheel():
    """Built from the sdist, so that both are tried."""
    call(sys.executable, "-m", "build", "--outdir", "dist", ROOT)
    return next(Path("dist").glob("*.whl"))


def git_url():
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_it_runs_init_the_job_a_query_and_the_page(source):
    call(sys.executable, "-m", "venv", "env")
    call("env/bin/pip", "install", "--quiet", source())
    twindiff = "env/bin/twindiff"
    shutil.copy(SAMPLES / "chargers/export/2026-03-01.jsonl", "export.jsonl")
    Path("job.yaml").write_text(call(twindiff, "init", "export.jsonl"))
    summary = json.loads(call(twindiff, "run", "--job", "job.yaml", "--out", "chargers", "--json"))
    assert (summary["conforming"], summary["drifting"]) == (195, 4)
    call(
        twindiff,
        "run",
        SAMPLES / "fleet.parquet",
        "--rules",
        SAMPLES / "rules.yaml",
        "--out",
        "report",
        "--run-date",
        "2026-03-08",
        "--workers",
        2,
    )
    assert call(
        twindiff, "query", "report", "SELECT conforming FROM runs", "--format", "csv"
    ).split() == ["conforming", "22"]
    call(twindiff, "html", "report", "--out", "page.html")
    assert "pump-22" in Path("page.html").read_text()
    refused = subprocess.run([twindiff, "serve"], capture_output=True, text=True)
    assert refused.returncode == 2
    assert refused.stderr == "error: serve needs its extra: pip install 'twindiff[serve]'\n"
