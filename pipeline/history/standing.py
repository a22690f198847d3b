"""How a fleet stands on a date: each known device conforms, drifts, or was not judged."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from pipeline.support.formatting import format_percent

NOT_JUDGED = ("silent", "absent", "rejected", "untargeted")
"""The reasons why a known device is not judged, as `sightings.presence` has them."""


@dataclass(frozen=True, kw_only=True)
class Standing:
    """Counts of devices. The gate, `summary`, the page, `runs` and the metrics all give these."""

    conforming: int
    drifting: int
    not_judged: int | None
    """None only for a run that could not store its history, and so cannot tell who is absent."""
    silent: int
    absent: int
    rejected: int
    untargeted: int
    judged: int
    """The conforming and the drifting devices."""
    seen: int
    """The judged and the untargeted devices."""
    documents: int
    """The seen and the silent devices."""
    seen_conforming_share: float | None

    @classmethod
    def of(cls, counts: Iterable[tuple[str, bool | None, int]]) -> Self:
        """Takes each `presence` and `conforms` of the devices, with how many have them."""
        devices = Counter[str]()
        for presence, conforms, count in counts:
            verdict = "conforming" if conforms else "drifting"
            devices[verdict if presence == "compared" else presence] += count
        judged = devices["conforming"] + devices["drifting"]
        seen = judged + devices["untargeted"]
        return cls(
            **{kind: devices[kind] for kind in ("conforming", "drifting", *NOT_JUDGED)},
            not_judged=sum(devices[kind] for kind in NOT_JUDGED),
            judged=judged,
            seen=seen,
            documents=seen + devices["silent"],
            seen_conforming_share=devices["conforming"] / seen if seen else None,
        )

    @classmethod
    def from_totals(cls, totals: Mapping[str, Any]) -> Self:
        return cls(**{field.name: totals[field.name] for field in fields(cls)})

    def in_words(self) -> str:
        """As in `3 conforming (75% of the 4 judged), 1 drifting, 2 not judged (2 silent)`."""
        share = f" ({format_percent(self.conforming, self.judged)} of the {self.judged:,} judged)"
        count = "an unknown number" if self.not_judged is None else f"{self.not_judged:,}"
        why = f" ({self.reasons(*NOT_JUDGED)})" if self.not_judged else ""
        return (
            f"{self.conforming:,} conforming{share if self.judged else ''},"
            f" {self.drifting:,} drifting, {count} not judged{why}"
        )

    def reasons(self, *kinds: str) -> str:
        """As in `5 silent, 1 rejected`. A kind with no device is left out."""
        counts = ((getattr(self, kind), kind) for kind in kinds)
        return ", ".join(f"{count:,} {kind}" for count, kind in counts if count)
