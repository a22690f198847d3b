"""What a task counted and noticed. Tallies add up, and stay small whatever the input."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice

_NOTES_A_TOPIC = 40
_LONGEST_NOTE = 300


@dataclass
class Tally:
    counts: Counter[str] = field(default_factory=Counter)
    outcomes: Counter[tuple[str, str]] = field(default_factory=Counter)
    """What became of the records: by feed, and by outcome or reason for rejection."""
    causes: Counter[tuple[str, str, str]] = field(default_factory=Counter)
    """The commonest rejects: by feed, reason and message."""
    examples: dict[tuple[str, str, str], str] = field(default_factory=dict)
    """Where each of those causes was first seen, with its whole message."""
    notes: defaultdict[str, dict[str, None]] = field(default_factory=lambda: defaultdict(dict))
    """The first few names seen, by topic."""
    used_rules: set[tuple[str, str | int]] = field(default_factory=set)

    def note(self, topic: str, names: Iterable[str]) -> None:
        noted = self.notes[topic]
        if len(noted) < _NOTES_A_TOPIC:
            noted.update((name[:_LONGEST_NOTE], None) for name in islice(names, _NOTES_A_TOPIC))

    def add(self, other: "Tally") -> None:
        self.counts.update(other.counts)
        self.outcomes.update(other.outcomes)
        self.causes.update(other.causes)
        self.examples = other.examples | self.examples
        self.used_rules |= other.used_rules
        for topic, names in other.notes.items():
            self.note(topic, names)
