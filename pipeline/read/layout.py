"""Where in a record the id, the two sides and the labels lie."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, get_args

from pipeline.base import pointers
from pipeline.base.errors import UsageError
from pipeline.read.ranks import Rank, rank_of

Feed = Literal["pairs", "target", "observed"]
PresetName = Literal["aws-shadow", "azure-twin", "ditto"]

_POINTERS = ("id_at", "target_id_at", "target_at", "observed_at", "target_key", "latest_by")


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How to read a fleet's records. Each field is the `twindiff run` flag of the same name.

    All but `not_before`, `preset` and `format` are JSON Pointers into a record; `labels` maps
    names to them.
    """

    id_at: str | None = None
    target_id_at: str | None = None
    target_at: str | None = None
    observed_at: str | None = None
    target_key: str | None = None
    latest_by: str | None = None
    not_before: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    preset: PresetName | None = None
    format: str | None = None


def check_layout(layout: Layout, *, has_feeds: bool) -> None:
    given = {_flag(name): getattr(layout, name) for name in _POINTERS}
    given |= {f"--label {name}": pointer for name, pointer in layout.labels.items()}
    for flag, pointer in given.items():
        if pointer is not None and not pointers.is_valid(pointer):
            raise UsageError(
                f"{flag}: {pointer!r} is not a JSON Pointer, which starts with / and has ~0 for ~;"
                f" did you mean {pointers.from_dots(pointer)!r}?"
            )
    if layout.preset not in (None, *get_args(PresetName)):
        raise UsageError(f"--preset is one of {', '.join(get_args(PresetName))}")
    for name in ("target_key", "target_id_at"):
        if getattr(layout, name) is not None and not has_feeds:
            raise UsageError(f"{_flag(name)} needs two feeds: --target FILES --observed FILES")
    if layout.not_before is not None and layout.latest_by is None:
        raise UsageError("--not-before needs --latest-by, to say where a record's time is")
    oldest_allowed(layout)


def oldest_allowed(layout: Layout) -> Rank | None:
    if layout.not_before is None:
        return None
    rank = rank_of(layout.not_before, is_number=True) or rank_of(layout.not_before, is_number=False)
    if rank is None:
        raise UsageError("--not-before takes a number or a timestamp such as 2026-03-01T12:00:00Z")
    return rank


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")
