"""Writes gauges for the textfile collector of Prometheus' node exporter."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from prometheus_client import CollectorRegistry, Metric, write_to_textfile
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from pipeline.job.summary import Summary
from pipeline.support.errors import UsageError

_LAST_RUN_PREFIX = "twindiff_last_run_"
_COUNTS = {
    "records": "Records read",
    "conforming": "Devices that conform",
    "drifting": "Devices that drift",
    "not_judged": "Known devices that are silent, absent, rejected or untargeted",
    "judged": "Devices that conform or drift",
    "documents": "Documents",
    "nonconforming": "Documents that do not conform",
    "silent": "Documents of known devices that did not report",
    "seen": "Documents of devices that reported",
    "seen_conforming_share": "The share of those that conform",
    "untargeted": "Documents of devices that reported and had nothing to judge",
    "rejects": "Records rejected",
}


def run_with_metrics(
    file: str | os.PathLike[str], fleet: str | None, run: Callable[[], Summary]
) -> Summary:
    """Calls `run`, and writes the gauges whether it succeeds or fails."""
    path, started = Path(file), time.time()
    if not path.parent.is_dir() or path.is_dir():
        raise UsageError(f"--metrics {path} has to be a file in a local folder that exists")
    try:
        summary = run()
    except BaseException:
        with suppress(OSError):
            _write_gauges(path, fleet, started, None)
        raise
    try:
        _write_gauges(path, fleet, started, summary)
    except OSError as error:
        warning = f"the metrics were not written: {error}"
        return replace(summary, warnings=[*summary.warnings, warning])
    return summary


def _write_gauges(path: Path, fleet: str | None, started: float, summary: Summary | None) -> None:
    now = time.time()
    gauges = [
        _gauge("last_run_success", "1 if the last run published its report.", summary is not None),
        _gauge("last_run_timestamp_seconds", "When the last run ended.", now),
        _gauge("last_run_duration_seconds", "How long the last run took.", now - started),
        *(_success_gauges(summary, now) if summary else ()),
    ]
    if fleet is not None:
        for gauge in gauges:
            for sample in gauge.samples:
                sample.labels["fleet"] = fleet
    gauges += [] if summary else _read_success_gauges(path)

    class Gauges(Collector):
        def collect(self) -> list[Metric]:
            return gauges

    registry = CollectorRegistry()
    registry.register(Gauges())
    write_to_textfile(str(path), registry)


def _success_gauges(summary: Summary, now: float) -> Iterator[Metric]:
    yield _gauge("last_success_timestamp_seconds", "When a run last published its report.", now)
    for name, meaning in _COUNTS.items():
        if (value := getattr(summary, name)) is not None:
            yield _gauge(name, f"{meaning}, in the last published run.", value)
    leaves = GaugeMetricFamily(
        "twindiff_leaves", "Leaves, in the last published run.", labels=["status"]
    )
    for status, count in summary.leaves.items():
        leaves.add_metric([status], count)
    yield leaves


def _read_success_gauges(path: Path) -> list[Metric]:
    try:
        earlier = list(text_string_to_metric_families(path.read_text("utf-8")))
    except (FileNotFoundError, ValueError):
        return []
    return [gauge for gauge in earlier if not gauge.name.startswith(_LAST_RUN_PREFIX)]


def _gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(f"twindiff_{name}", meaning, float(value))
