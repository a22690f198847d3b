"""Where the devices of a shard get their targets, and what is counted of that."""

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
    lacking: Counter[str] = field(default_factory=Counter)
    """For each label that targets go by: the devices that lack it."""
    unfit: Counter[str] = field(default_factory=Counter)
    """For each label in a layer's template: the devices whose value no file's name can hold."""
    files_used: set[int] = field(default_factory=set)
    # These count the devices to which their peers give no target.
    alone: int = 0
    in_new_small_groups: int = 0
    with_no_agreed_value: int = 0


class TargetSource:
    """This one leaves each record the target that was read with it."""

    def compare(
        self, batch: pa.Table, book: Rulebook, run_date: date, tally: TargetTally
    ) -> Iterator[ComparedBatch]:
        return compare(batch, book, run_date)

    def note_unseen(self, devices: pa.Table, tally: TargetTally) -> None:
        """Takes the `doc_id` and `labels` of rejects, or of devices with no record."""
