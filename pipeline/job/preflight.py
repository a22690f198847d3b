"""Checks a job, and refuses all that can be refused before any work is done."""

from dataclasses import dataclass
from datetime import UTC, date, datetime

from pipeline.base.report_format import plain_date, require_whole_report
from pipeline.base.storage import Location
from pipeline.job.secrets import SecretPointers, with_preset_secrets
from pipeline.job.settings import Job, checked_feeds
from pipeline.read.files.finding import FeedFiles, OwnFiles, find_files
from pipeline.read.files.units import InputFile
from pipeline.read.layout import Feed
from pipeline.read.records.presets import PRESETS
from pipeline.rules.files import load_rules, rules_files
from pipeline.rules.options import Rules


@dataclass(frozen=True)
class CheckedJob:
    job: Job
    started: datetime
    run_date: date
    report: Location
    rules: Rules
    feeds: dict[Feed, FeedFiles]

    @property
    def files(self) -> dict[Feed, list[InputFile]]:
        return {feed: found.files for feed, found in self.feeds.items()}

    @property
    def rules_at_work(self) -> Rules:
        return with_preset_secrets(self.rules, self.job.layout)

    @property
    def weight(self) -> int:
        return sum(file.weight for files in self.files.values() for file in files)


def preflight(job: Job) -> CheckedJob:
    started, inputs = datetime.now(UTC), checked_feeds(job)
    report = require_whole_report(Location.of(job.out))
    defaults = PRESETS[job.layout.preset].rules if job.layout.preset else {}
    rules = load_rules(job.rules, job.layout.labels, defaults)
    SecretPointers(
        with_preset_secrets(rules, job.layout), job.layout, list(inputs)
    ).require_open_ids()
    own = OwnFiles(report.real_path(), frozenset(one.real_path() for one in rules_files(job.rules)))
    report.require_bucket()
    return CheckedJob(
        job=job,
        started=started,
        run_date=plain_date(job.run_date),
        report=report,
        rules=rules,
        feeds={feed: find_files(paths, job.layout.format, own) for feed, paths in inputs.items()},
    )
