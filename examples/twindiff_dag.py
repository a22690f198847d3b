"""An Airflow 3 DAG: compare the fleet, then write the page and hold the night to its limits.

twindiff lives in an environment of its own, so the tasks call its command. Arguments go as a
list and never through a shell.
"""

import os
import subprocess
from datetime import UTC

from airflow.sdk import Asset, dag, get_current_context, task

try:
    from airflow.sdk.exceptions import AirflowFailException
except ImportError:  # before Airflow 3.2
    from airflow.exceptions import AirflowFailException

TWINDIFF = os.environ.get("TWINDIFF_COMMAND", "/opt/twindiff/bin/twindiff")
FLEET = os.environ.get("TWINDIFF_FLEET", "/srv/fleet")
REPORT = f"{FLEET}/report"
"""The `out` of the job file."""

WRONG_OR_NONCONFORMING = (2, 3)


def run_date() -> str:
    """A run that was started by hand or by an asset may have no logical date."""
    dag_run = get_current_context()["dag_run"]
    return (dag_run.logical_date or dag_run.run_after).astimezone(UTC).date().isoformat()


def twindiff(*arguments: str) -> None:
    """Fails in a way that Airflow retries only where a retry can help."""
    finished = subprocess.run([TWINDIFF, *arguments, "--run-date", run_date()], check=False)
    if finished.returncode in WRONG_OR_NONCONFORMING:
        raise AirflowFailException(f"twindiff exited with {finished.returncode}")
    finished.check_returncode()


@dag(schedule="30 2 * * *", catchup=False, max_active_runs=1, default_args={"retries": 3})
def twindiff_nightly() -> None:
    @task(outlets=[Asset(name="twindiff_report", uri=REPORT)])
    def run() -> None:
        twindiff("run", "--job", f"{FLEET}/job.yaml")

    @task
    def page() -> None:
        twindiff("html", REPORT, "--out", f"{FLEET}/pages/{run_date()}.html")

    @task
    def gate() -> None:
        twindiff("check", REPORT, "--max-nonconforming", "2%", "--max-absent", "1%")

    run() >> [page(), gate()]


twindiff_nightly()
