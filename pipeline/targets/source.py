"""The interface through which a shard gets its targets, and the counts kept for warnings."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import date

import pyarrow as pa

from pipeline.engine.compare import ComparedBatch, compare
from pipeline.read.outcomes import Tally
from pipeline.rules.book import Rulebook


@dataclass
class TargetTally(Tally):
    missing_label: Counter[str] = field(default_factory=Counter)
    """For each label that layers or peers use: the number of devices that lack it."""
    slash_in_label: Counter[str] = field(default_factory=Counter)
    """For each label in a layer's template: the devices whose value cannot be a file name."""
    files_used: set[int] = field(default_factory=set)
    # The devices that get no target from their peers, by cause.
    without_peers: int = 0
    in_new_small_groups: int = 0
    with_no_agreed_value: int = 0


class TargetSource:
    """Compares each record with the target that was read with it. Subclasses make targets."""

    def compare(
        self, batch: pa.Table, book: Rulebook, run_date: date, tally: TargetTally
    ) -> Iterator[ComparedBatch]:
        return compare(batch, book, run_date)

    def note_uncompared(self, devices: pa.Table, tally: TargetTally) -> None:
        """Takes note of the `doc_id` and `labels` of rejects, or of devices with no record."""
