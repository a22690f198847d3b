"""The SQL of `twindiff views` in the oldest DuckDB that it is meant for."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import pipeline
from pipeline.query.views import describe_views
from tests.bench.inputs import released
from tests.query.test_growing_reports import grow
from tests.support import ROOT, TWINDIFF, fleet, write, write_lines

COUNT = "SELECT count(*), count(DISTINCT COLUMNS(*)) FROM {}"
DRIVER = f"""
import duckdb, json, sys
db = duckdb.connect()
db.execute(open("views.sql").read())
print(json.dumps([db.execute({COUNT!r}.format(view)).fetchone() for view in sys.argv[1:]]))
"""


@pytest.fixture(scope="module")
def old_python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("duckdb-1.1")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    install = [folder / "bin/pip", "install", "--quiet", "--only-binary=:all:", "duckdb==1.1.*"]
    subprocess.run(install, check=True)
    return folder / "bin/python"


def assert_same_counts(old_python, views):
    with pipeline.open_report("report") as db:
        expected = [list(db.execute(COUNT.format(view)).fetchone()) for view in views]
    assert json.loads(subprocess.check_output([old_python, "-c", DRIVER, *views])) == expected


@pytest.mark.parametrize("day", [6, 8])
def test_every_view_over_dates_of_two_releases(cli, run, old_python, day):
    shutil.copytree(ROOT / "tests/reports/format-1", "report")
    grow(run(fleet(2, observed=2), day=day))
    write("views.sql", cli("views", "report").out)
    assert_same_counts(old_python, [*describe_views(), "notes"])


def test_the_views_of_peers_that_agree_and_then_do_not(cli, run, old_python):
    shutil.copytree(ROOT / "tests/reports/b0607da", "report")
    for day, values in enumerate(["baaaa", "bbaaa"], start=8):
        devices = ({"doc_id": f"d{n}", "v": v, "w": n == 4} for n, v in enumerate(values))
        run(observed=write_lines("f.jsonl", devices), peers=True, day=day)
    write("views.sql", cli("views", "report").out)
    assert_same_counts(old_python, describe_views())


@pytest.mark.parametrize("name", ["format-1", "def4c54"])
def test_the_views_of_a_released_report_see_later_dates(cli, run, old_python, name):
    shutil.copytree(ROOT / "tests/reports" / name, "report")
    write("views.sql", cli("views", "report").out)
    assert_same_counts(old_python, describe_views())
    run(fleet(2, observed=2), day=9)
    assert_same_counts(old_python, describe_views())

    earlier_release = [*released("def4c54"), "run", "fleet.jsonl", "--out", "report"]
    subprocess.run([*earlier_release, "--run-date", "2026-03-08"], check=True, capture_output=True)
    behind = subprocess.run(
        [old_python, "-c", DRIVER, "open_drift"], capture_output=True, text=True
    )
    assert "run `twindiff refresh`" in behind.stderr
    assert cli("prune", "report", "--keep-days", 0).code == 0
    assert_same_counts(old_python, describe_views())
    assert cli("show", "report", "d0", "--json").json["deviations"][0]["since"] == "2026-03-08"


@pytest.mark.parametrize("name", ["format-1", "def4c54"])
def test_a_released_report_on_a_read_only_disk(old_python, name):
    """Root may write whatever the modes say, unless it gives up that capability."""
    shutil.copytree(ROOT / "tests/reports" / name, "report")
    subprocess.run(["chmod", "-R", "a-w", "report"], check=True)
    as_a_user = ["setpriv", "--bounding-set=-dac_override"] if os.getuid() == 0 else []

    def twindiff(*arguments):
        command = ["env", f"XDG_CACHE_HOME={Path.cwd()}/cache", *as_a_user, *TWINDIFF, *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True)

    assert "Fleet drift" in twindiff("summary", "report").stdout
    views = twindiff("views", "report")
    assert "report cannot be written" in views.stderr
    write("views.sql", views.stdout)
    assert_same_counts(old_python, describe_views())
    assert not Path("report/_history").exists()
