"""What a run counted, from which its summary, manifest and warnings are made."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import date
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.engine.compare import ComparedBatch
from pipeline.read.inventory import Coverage
from pipeline.read.layout import Feed
from pipeline.read.outcomes import FeedTally, Tally
from pipeline.report.format import MAX_OWN_ARRAYS
from pipeline.report.tables import STATUS_NAMES
from pipeline.rules.effects import Effects
from pipeline.rules.options import ArrayNaming
from pipeline.targets.layers.files import LayerReadResult
from pipeline.targets.source import TargetTally


@dataclass
class PairTally(Tally):
    documents: int = 0
    conforming: int = 0
    silent: int = 0
    untargeted: int = 0
    targeted: int = 0
    """The documents, silent or not, with a target leaf or an expectation left to judge."""
    deviations: int = 0
    waived: int = 0
    statuses: Counter[str] = field(default_factory=Counter)
    numbered: int = 0
    """The pairs with a FILE:NUMBER id."""
    refusals: Counter[int] = field(default_factory=Counter)
    joined: int = 0
    """The pairs with a record in each of two feeds."""
    joined_rejects: int = 0
    """The joined pairs that the engine rejected, so that their target records were lost too."""
    labels: set[str] = field(default_factory=set)
    """The names of the labels that some document or reject has."""
    secret_labels: set[str] = field(default_factory=set)
    """The names of the labels that were masked in some document."""
    effects: Effects = field(default_factory=Effects)
    own_arrays: set[ArrayNaming] = field(default_factory=set)
    """The `arrays` entries of records that named elements, up to one more than the limit."""
    targets: TargetTally = field(default_factory=TargetTally)

    def count(self, comparison: ComparedBatch, documents: pa.Table) -> None:
        def total(column: pa.ChunkedArray) -> int:
            return int(pc.sum(column, min_count=0).as_py())

        rejected, has_both = list(comparison.errors), comparison.pairs["has_both"].to_numpy()
        is_targeted = comparison.is_targeted
        self.documents += len(documents)
        self.conforming += total(documents["conforms"])
        self.silent += total(pc.equal(documents["presence"], "silent"))
        self.untargeted += total(pc.equal(documents["presence"], "untargeted"))
        self.refusals += comparison.refusals
        self.targeted += int(is_targeted.sum() - is_targeted[rejected].sum())
        self.deviations += total(documents["deviations"])
        self.waived += total(documents["waived"])
        self.statuses.update({name: total(documents[name]) for name in STATUS_NAMES})
        self.numbered += total(comparison.pairs["is_numbered"])
        self.joined += int(has_both.sum())
        self.joined_rejects += int(has_both[rejected].sum())
        self.note_labels(documents)
        self.effects += comparison.effects
        self.own_arrays = set(islice(self.own_arrays | comparison.own_arrays, MAX_OWN_ARRAYS + 1))

    def note_labels(self, devices: pa.Table) -> None:
        for chunk in devices["labels"].chunks:
            self.labels.update(chunk.keys.unique().to_pylist())


@dataclass
class RunTally:
    feeds: dict[Feed, FeedTally]
    inventory: Coverage | None
    layers: LayerReadResult | None
    pairs: PairTally = field(default_factory=PairTally)
    earlier_peers_date: date | None = None
    """The earlier date whose targets the peers could hold."""

    @property
    def without_record(self) -> int:
        """The devices that only the inventory knows."""
        return self.inventory.without_record if self.inventory else 0

    def all_feeds(self) -> FeedTally:
        total = FeedTally()
        for feed in self.feeds.values():
            total += feed
        if self.layers:
            total += self.layers.tally
        return total
