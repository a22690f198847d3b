"""Where in a record the id, the two sides and the labels lie, and which record is the latest."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Annotated, Literal, NamedTuple, get_args

from pipeline.read.options import Option, OptionKind, options_of
from pipeline.support.errors import UsageError
from pipeline.syntax import pointers
from pipeline.syntax.pointers import Pointer
from pipeline.syntax.values import EXACT, exact_number, seconds_at_offset, seconds_since_1970
from pipeline.syntax.yaml_text import VERSIONS

Feed = Literal["pairs", "target", "observed"]
PresetName = Literal["aws-shadow", "azure-twin", "ditto", "kubernetes"]

_FORMATS = ("jsonl", "json", "parquet", "yaml", "csv")

Rank = str
"""The number or timestamp at `--latest-by`, as text that sorts exactly as the value does.

The first letter is the value's kind, a key of `RANK_KINDS`. Ranks of two kinds cannot be ordered.
"""

NO_RANK: Rank = ""
RANK_KINDS = {"n": "number", "t": "timestamp"}

_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_COMPLEMENT = str.maketrans("0123456789", "9876543210")
_EXPONENT_BIAS = 500
"""Added to a rank's exponent, so that it is three digits with no sign."""


def _pointer_option(help_: str) -> Option:
    return Option(OptionKind.POINTER, "P", help_)


@dataclass(frozen=True, kw_only=True)
class Layout:
    """How to read a fleet's records. Each field is the `twindiff run` flag of the same name.

    All but `not_before`, `preset`, `format`, `yaml`, `nest` and `id_from_path` are JSON Pointers.
    `id_at` may be a list of them, and `labels` maps names to them.
    """

    preset: Annotated[
        PresetName | None,
        Option(OptionKind.TEXT, None, "Read this platform's export.", choices=get_args(PresetName)),
    ] = None
    format: Annotated[
        str | None,
        Option(
            OptionKind.TEXT,
            "|".join(_FORMATS),
            "For files whose name does not tell.",
            choices=_FORMATS,
        ),
    ] = None
    yaml: Annotated[
        str | None,
        Option(
            OptionKind.SCALAR, "|".join(VERSIONS), "The version of YAML in which documents are."
        ),
    ] = None
    nest: Annotated[
        str | None,
        Option(OptionKind.TEXT, "SEPARATOR", "Split flat names, as desired.pump.bar, into paths."),
    ] = None
    id_from_path: Annotated[
        bool, Option(OptionKind.SWITCH, None, "Each file is one document, named by its path.")
    ] = False
    records_at: Annotated[
        str | None,
        _pointer_option("Where in each JSON or YAML value its records are. '' is the root."),
    ] = None
    id_at: Annotated[
        str | Sequence[str] | None,
        Option(OptionKind.POINTERS, "P", "Where the id is, or one part of it, if not at /doc_id."),
    ] = None
    target_id_at: Annotated[
        str | None, _pointer_option("Where a target's id is, if that differs.")
    ] = None
    target_at: Annotated[str | None, _pointer_option("Where the target is.")] = None
    observed_at: Annotated[str | None, _pointer_option("Where the observed document is.")] = None
    target_key: Annotated[
        str | None, _pointer_option("Where an observed record names its golden target.")
    ] = None
    latest_by: Annotated[
        str | None,
        _pointer_option("Of one id's records, take the one with the greatest value here."),
    ] = None
    not_before: Annotated[
        str | None,
        Option(OptionKind.SCALAR, "VALUE", "Reject a latest record that is older, as with -36h."),
    ] = None
    labels: Annotated[
        Mapping[str, str],
        Option(OptionKind.LABELS, "NAME=P", "Keep the value at a pointer as a label.", "--label"),
    ] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.id_at is not None and not isinstance(self.id_at, str) and len(self.id_at) < 2:
            object.__setattr__(self, "id_at", next(iter(self.id_at), None))


class Envelope(NamedTuple):
    """Where the records lie within each JSON or YAML value of a file."""

    pointer: Pointer
    is_optional: bool = False
    """Whether a value that has nothing at the pointer is itself a record."""

    @property
    def is_in_each_element(self) -> bool:
        """Whether the pointer applies to each element of an array, as of pages saved together."""
        return bool(self.pointer) and not self.pointer[0].isdigit()


def id_parts(layout: Layout) -> list[str]:
    return [layout.id_at] if isinstance(layout.id_at, str) else list(layout.id_at or ())


def check_layout(layout: Layout, *, has_feeds: bool) -> None:
    options = options_of(Layout)
    given = [
        (option.flag(name), getattr(layout, name))
        for name, option in options.items()
        if option.kind is OptionKind.POINTER
    ]
    given += [("--id-at", pointer) for pointer in id_parts(layout)]
    given += [(f"--label {name}", pointer) for name, pointer in layout.labels.items()]
    for flag, pointer in given:
        if pointer is not None and not pointers.is_valid(pointer):
            raise UsageError(
                f"{flag}: {pointer!r} is not a JSON Pointer, which starts with / and has ~0 for ~;"
                f" did you mean {pointers.from_dots(pointer)!r}?"
            )
    if layout.preset not in (None, *get_args(PresetName)):
        raise UsageError(f"--preset is one of {', '.join(get_args(PresetName))}")
    if layout.yaml not in (None, *VERSIONS):
        raise UsageError(f"--yaml is {' or '.join(VERSIONS)}")
    if layout.nest == "":
        raise UsageError("--nest takes what stands between the parts of a name, as in --nest .")
    for name in ("target_key", "target_id_at"):
        if getattr(layout, name) is not None and not has_feeds:
            flag = options[name].flag(name)
            raise UsageError(f"{flag} needs two feeds: --target FILES --observed FILES")
    if layout.not_before is not None and layout.latest_by is None:
        raise UsageError("--not-before needs --latest-by, to say where a record's time is")
    feeds: list[Feed] = ["target", "observed"] if has_feeds else ["pairs"]
    if layout.id_from_path and not any(has_ids_from_path(layout, feed) for feed in feeds):
        raise UsageError("give either --id-from-path or --id-at, not both")
    oldest_allowed(layout)


def has_ids_from_path(layout: Layout, feed: Feed) -> bool:
    """Whether `--id-from-path` applies to a feed. A feed with its own id pointer is exempt."""
    pointer = layout.target_id_at if feed == "target" else layout.id_at
    return layout.id_from_path and pointer is None


def resolve_not_before(layout: Layout, run_date: date) -> Layout:
    """Returns the layout with a timestamp in place of an offset in `not_before`."""
    seconds = seconds_at_offset(layout.not_before or "", run_date)
    if seconds is None:
        return layout
    try:
        return replace(layout, not_before=datetime.fromtimestamp(seconds, UTC).isoformat())
    except ValueError:
        raise UsageError(f"--not-before {layout.not_before} is too far from the run date") from None


def oldest_allowed(layout: Layout) -> Rank | None:
    if layout.not_before is None:
        return None
    rank = rank_of(layout.not_before, is_number=True) or rank_of(layout.not_before, is_number=False)
    if rank is None:
        raise UsageError(
            "--not-before takes a number or a timestamp such as 2026-03-01T12:00:00Z,"
            " or an offset from the run date such as -36h or -2d"
        )
    return rank


def rank_of(text: str, *, is_number: bool) -> Rank | None:
    if is_number:
        number = exact_number(text) if _NUMBER.fullmatch(text) else None
        return None if number is None else "n" + _sortable_text(number)
    seconds = seconds_since_1970(text)
    return None if seconds is None else "t" + _sortable_text(seconds)


def days_before(time: Rank, days: int) -> Rank:
    """Returns the rank of the timestamp that lies `days` before the one with the rank `time`.

    >>> days = [rank_of(day, is_number=False) for day in ("1969-12-25", "1970-01-01", "1970-01-08")]
    >>> [days_before(day, 7) for day in days[1:]] == days[:-1], days_before(days[0], -7) == days[1]
    (True, True)
    """
    sign, magnitude = time[1], time[2:]
    if sign == "0":
        magnitude = magnitude.removesuffix("~").translate(_COMPLEMENT)
    seconds = Decimal(f"0.{magnitude[3:]}0e{int(magnitude[:3] or 0) - _EXPONENT_BIAS + 1}")
    return "t" + _sortable_text(EXACT.subtract(-seconds if sign == "0" else seconds, days * 86_400))


def _sortable_text(number: Decimal) -> str:
    """Encodes the sign (0, 1 or 2), the exponent and the digits. Negatives are complemented."""
    if not number:
        return "1"
    digits = "".join(map(str, number.as_tuple().digits)).rstrip("0")
    magnitude = f"{number.adjusted() + _EXPONENT_BIAS:03}{digits}"
    return f"2{magnitude}" if number > 0 else f"0{magnitude.translate(_COMPLEMENT)}~"
