"""Prints the seconds that a tiny run takes once it has compared: `tiny_steps.py FOLDER ROUNDS`."""

import json
import statistics
import sys
from datetime import date
from pathlib import Path

import pipeline

folder, rounds = Path(sys.argv[1]), int(sys.argv[2])
folder.mkdir(parents=True, exist_ok=True)
seconds = []
for report in (folder / f"report-{number}" for number in range(3 * rounds)):
    for day in (1, 2, 3):
        records = (
            {"doc_id": number, "target": {"v": 0}, "observed": {"v": (number + day) % 2}}
            for number in range(10)
        )
        (folder / "in.jsonl").write_text("\n".join(map(json.dumps, records)))
        job = pipeline.Job(inputs=folder / "in.jsonl", out=report, run_date=date(2026, 3, day))
        summary = pipeline.run(job)
        manifest = json.loads(Path(summary.report, "manifest.json").read_text())
        seconds.append(summary.seconds - manifest["timings"]["total"])
print(statistics.median(seconds))
