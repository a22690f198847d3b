"""The tutorial, typed into a shell."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from pipeline.report.format import today
from tests.support import ROOT, SAMPLES, write

BIN = Path(sys.executable).parent


def shell(command):
    environment = os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"}
    finished = subprocess.run(
        ["sh", "-c", command], env=environment, capture_output=True, text=True
    )
    assert finished.returncode == 0, finished.stderr
    return (finished.stderr + finished.stdout).splitlines()


def test_each_step_prints_the_lines_that_the_page_shows():
    shutil.copytree(SAMPLES / "chargers", ".", dirs_exist_ok=True)
    page = (ROOT / "docs/tutorial.md").read_text("utf-8")
    for language, text in re.findall(r"^```(\w+)\n(.*?)^```", page, re.MULTILINE | re.DOTALL):
        if language == "yaml":
            write("job.yaml", text)
        elif language == "console":
            for step in re.split(r"^\$ ", text.replace("\\\n", ""), flags=re.MULTILINE)[1:]:
                command, *shown = step.splitlines()
                assert [line for line in shell(command) if line in shown] == shown
        elif language == "crontab":
            shutil.copy("export/2026-03-01.jsonl", f"export/{today()}.jsonl")
            command = text.splitlines()[-1].split(maxsplit=5)[-1].replace(r"\%", "%")
            shell(command.replace("/srv/fleet", "."))
    assert str(today()) in Path("drift.html").read_text()
    assert f"{today()} passes the gate" in Path("night.log").read_text()
