"""The DAG under a real Airflow 3 in its own environment, and the crontab line under a shell."""

import json
import os
import shutil
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest

from pipeline.report.format import today
from tests.support import ROOT, fleet, write, write_lines

AIRFLOW = ROOT / ".venv-airflow/bin"
BIN = Path(sys.executable).parent
DRIVER = """
import json, sys
from datetime import datetime
from airflow.models.asset import AssetEvent
from airflow.utils.session import create_session
from twindiff_dag import twindiff_nightly

logical_date = datetime.fromisoformat(sys.argv[1]) if sys.argv[1] else None
run = twindiff_nightly().test(logical_date=logical_date)
with create_session() as session:
    events = session.query(AssetEvent).filter_by(source_run_id=run.run_id).count()
tasks = {one.task_id: [one.state, one.try_number] for one in run.get_task_instances()}
found = {"state": run.state, "dated": run.logical_date is not None, "events": events, **tasks}
json.dump(found, open("outcome.json", "w"))
"""


@pytest.fixture(scope="module")
def airflow(tmp_path_factory):
    home = tmp_path_factory.mktemp("airflow")
    (home / "dags").mkdir()
    shutil.copy(ROOT / "examples/twindiff_dag.py", home / "dags")
    environment = os.environ | {
        "AIRFLOW_HOME": str(home),
        "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
        "AIRFLOW__CORE__DEFAULT_TASK_RETRY_DELAY": "1",
        "PYTHONPATH": str(home / "dags"),
        "TWINDIFF_COMMAND": str(BIN / "twindiff"),
        "TWINDIFF_FLEET": str(home / "fleet"),
    }
    subprocess.run([AIRFLOW / "airflow", "db", "migrate"], env=environment, check=True)

    def run_dag(logical_date):
        # Airflow refuses an asset whose address changes, so the link does instead.
        (home / "fleet").unlink(missing_ok=True)
        (home / "fleet").symlink_to(Path.cwd())
        subprocess.run(
            [AIRFLOW / "python", "-c", DRIVER, logical_date], env=environment, check=True
        )
        return json.loads(Path("outcome.json").read_text())

    return run_dag


@pytest.fixture(autouse=True)
def _a_job(_in_its_own_folder):
    shutil.copy(ROOT / "examples/job.yaml", ".")
    write("rules.yaml", "default_tolerance_ratio: 0.01")


def test_a_conforming_fleet_with_a_logical_date(airflow):
    write_lines("export/2026-03-01.jsonl", fleet(3))
    tasks = {name: ["success", 1] for name in ("run", "page", "gate")}
    assert airflow("2026-03-01T02:30:00Z") == {
        "state": "success",
        "dated": True,
        "events": 1,
        **tasks,
    }
    assert Path("pages/2026-03-01.html").exists()


def test_a_nonconforming_fleet_with_no_logical_date_fails_the_gate_alone(airflow):
    write_lines(f"export/{today()}.jsonl", fleet(3, observed=2))
    tasks = {"run": ["success", 1], "page": ["success", 1], "gate": ["failed", 1]}
    assert airflow("") == {"state": "failed", "dated": False, "events": 1, **tasks}


def test_a_late_export_is_retried_and_bad_rules_are_not(airflow):
    assert airflow("2026-03-02T02:30:00Z")["run"] == ["failed", 4]
    write("rules.yaml", "tolerance: 1")
    assert airflow("2026-03-03T02:30:00Z")["run"] == ["failed", 1]


def test_the_dag_fails_the_gate_on_each_night_that_devices_are_missing(airflow):
    for day, count in enumerate((20, 2, 2), start=4):
        write_lines(f"export/2026-03-0{day}.jsonl", fleet(count))
        outcome = airflow(f"2026-03-0{day}T02:30:00Z")
        assert outcome["gate"] == ["success" if count == 20 else "failed", 1]


def mail_of_the_crontab():
    line = (ROOT / "examples/crontab").read_text().splitlines()[-1].split(maxsplit=5)[-1]
    command = line.replace("\\%", "%").replace("/srv/fleet", ".")
    environment = {"PATH": f"{BIN}:/usr/bin:/bin"}
    finished = subprocess.run(
        ["sh", "-c", command], env=environment, capture_output=True, text=True
    )
    return finished.stdout + finished.stderr


@pytest.mark.parametrize(
    ("tonight", "passes"),
    [
        (fleet(20), True),
        (fleet(20, observed=2), False),
        (fleet(2), False),
        ([*fleet(1), *(record | {"target": {}} for record in fleet(20)[1:])], False),
    ],
    ids=["conforming", "drifting", "missing for a second night", "untargeted"],
)
def test_the_crontab_line_speaks_only_when_the_gate_fails(run, tonight, passes):
    write("rules.yaml", "allow_unexpected: true")
    for days_ago, records in ((2, fleet(20)), (1, tonight)):
        run(records, name="pumps", run_date=today() - timedelta(days=days_ago))
    write_lines(f"export/{today()}.jsonl", tonight)
    mail = mail_of_the_crontab()
    assert mail.partition("\n")[0] == ("" if passes else f"{today()} fails the gate")
    assert Path("drift.html").exists()


def test_the_crontab_line_tells_of_a_run_that_was_refused():
    for count, is_refused in ((20, False), (2, True)):
        write_lines(f"export/{today()}.jsonl", fleet(count))
        assert ("lacks 18 of the 20 devices" in mail_of_the_crontab()) == is_refused
