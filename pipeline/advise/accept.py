"""`twindiff accept`: writes waivers for problems as they stand. The report is not changed."""

import re
from collections.abc import Collection, Iterator, Sequence
from datetime import date
from typing import NamedTuple

from pipeline.query.connection import Warn
from pipeline.query.date_reader import DateReader, Where, query_date
from pipeline.query.questions import require_problem
from pipeline.report.tables import MASK
from pipeline.rules.validation import parse_content, read_content, validate_rules
from pipeline.rules.values import MAX_FILE_ENTRIES
from pipeline.rules.waivers import MAX_WAIVER_IDS
from pipeline.support.errors import UsageError
from pipeline.support.formatting import format_text, yaml_scalar
from pipeline.support.storage import Location
from pipeline.syntax.values import exact_number

HEADER = "# Written by twindiff accept, which may add to this file."
_FILE_KIND = "rules file"
_DEVICES_BY_DEVIATIONS = f"""
SELECT list(doc_id ORDER BY doc_id) AS ids, deviations
FROM (
    SELECT doc_id, list((path, observed_type, observed_value, is_reordered) ORDER BY path)
        AS deviations
    FROM (
        SELECT *, expected IS NULL AND observed_value IS NULL AND observed_type = target_type
            AS is_reordered
        FROM open_drift WHERE problem_id IN (SELECT unnest($problems))
    )
    GROUP BY doc_id
)
GROUP BY deviations ORDER BY ids[1] LIMIT {MAX_FILE_ENTRIES + 1}"""
_TOO_MANY_WAIVERS = (
    f"that takes over {MAX_FILE_ENTRIES:,} waivers, the most that rules may have. Values"
    " that differ on so many devices need a tolerance or an ignore, which twindiff suggest drafts"
)
_NOT_FINITE = {"NaN": ".nan", "Infinity": ".inf", "-Infinity": "-.inf"}
_CONTAINER_PINS = {"object": "{...}", "array": "[...]"}
_MAX_PLAIN_KEY_LENGTH = 1000  # In YAML, a key of over 1,024 characters needs a `?` before it.
_MAX_NUMBER_LENGTH = 1000


class _Deviation(NamedTuple):
    path: str
    type: str | None
    value: str | None
    is_reordered: bool | None

    def why_unpinnable(self) -> str | None:
        """Says why a waiver cannot pin the observed value, or returns None if it can."""
        if self.value == MASK:
            return "a secret"
        if self.is_reordered:
            return "the order of an array"
        number = self.value if self.type == "number" else None
        if number and (len(number) > _MAX_NUMBER_LENGTH or exact_number(number) is None):
            return "so large or so long a number"
        return None

    def as_pin(self) -> str:
        key = yaml_scalar(self.path)
        if self.value is None:
            value = _CONTAINER_PINS[str(self.type)]
        elif self.type == "string":
            value = yaml_scalar(self.value)
        else:
            value = _NOT_FINITE.get(self.value, self.value)
        return f"{'? ' * (len(key) > _MAX_PLAIN_KEY_LENGTH)}{key}: {value}"

    def as_pattern(self) -> str:
        """Returns the path as a pattern, with `*` for `~#N`, the report's mask of a secret name."""
        return yaml_scalar(re.sub("/~#[0-9]+", "/*", self.path.replace("*", "~2")))


class AcceptedProblems(NamedTuple):
    text: str  # The whole rules file.
    deviations: int
    devices: int


def accept(
    report: Location,
    problems: Sequence[str],
    *,
    reason: str,
    until: date | None,
    to: Location | None,
    run_date: date | None,
    where: Where,
    warn: Warn,
) -> AcceptedProblems:
    """Drafts the waivers, and writes them to `to` if given. `run_date` None means the newest."""
    if not reason.strip():
        raise UsageError("--reason has to say why the problems are accepted")
    existing = _read_existing(to) if to else None
    groups = query_date(
        report, run_date, where, lambda reader: _query_open(reader, problems, until), warn
    )
    existing_lines = set((existing or "").splitlines())
    lines = [
        line
        for ids, deviations in groups
        for line in _format_waivers(ids, deviations, reason, until)
        if line not in existing_lines
    ]
    text = "\n".join([existing.rstrip() if existing else f"{HEADER}\nwaivers:", *lines, ""])
    _require_loadable(text, to or Location.of("accepted.yaml"))
    if to:
        with to.prepare_to_write().create(durable=True) as stream:
            stream.write(text.encode())
    return AcceptedProblems(
        text,
        deviations=sum(len(ids) * len(deviations) for ids, deviations in groups),
        devices=sum(len(ids) for ids, _ in groups),
    )


def _read_existing(file: Location) -> str | None:
    if not file.path.lower().endswith((".yaml", ".yml")):
        raise UsageError(f"accept writes YAML, so --to takes a name that ends in .yaml, not {file}")
    if not file.entry():
        return None
    text = read_content(file, _FILE_KIND).decode("utf-8-sig", "surrogateescape")
    if HEADER not in text.splitlines():
        raise UsageError(
            f"accept did not write {file}, and leaves it alone; give --to a file of its own, and"
            " list both under --rules"
        )
    return text


def _query_open(
    reader: DateReader, problems: Sequence[str], until: date | None
) -> list[tuple[list[str], list[_Deviation]]]:
    """Groups the devices that have the same deviations. Returns each group's ids and deviations."""
    if until and until < reader.run_date:
        raise UsageError(f"--until {until} is before the date that is accepted, {reader.run_date}")
    require_problem(reader, *problems)
    groups = reader.db.execute(_DEVICES_BY_DEVIATIONS, {"problems": list(problems)}).fetchall()
    if not groups:
        raise UsageError(f"there is nothing to accept: none of that is open on {reader.run_date}")
    if len(groups) > MAX_FILE_ENTRIES:
        raise UsageError(_TOO_MANY_WAIVERS)
    return [(ids, [_Deviation(*one) for one in deviations]) for ids, deviations in groups]


def _format_waivers(
    ids: Sequence[str], deviations: Sequence[_Deviation], reason: str, until: date | None
) -> Iterator[str]:
    """Yields a waiver that pins values, and one that lists the fields that cannot be pinned."""
    pinned = [one for one in deviations if not one.why_unpinnable()]
    unpinned = [one for one in deviations if one.why_unpinnable()]
    if unpinned and not until:
        first = unpinned[0]
        raise UsageError(
            f"{format_text(first.path)} on {format_text(ids[0])} cannot be pinned, as it is"
            f" {first.why_unpinnable()}; give --until DATE, to accept any value there until then"
        )
    observed = [one.as_pin() for one in pinned if one.type]
    absent = [yaml_scalar(one.path) for one in pinned if not one.type]
    pins = _format_member("observed", "{}", observed) + _format_member("absent", "[]", absent)
    fields = _format_member("fields", "[]", dict.fromkeys(one.as_pattern() for one in unpinned))
    ending = f"{f'until: {until}, ' if until else ''}reason: {yaml_scalar(reason)}"
    for start in range(0, len(ids), MAX_WAIVER_IDS):
        devices = _format_member(
            "ids", "[]", list(map(yaml_scalar, ids[start : start + MAX_WAIVER_IDS]))
        )
        yield from (f"  - {{{devices}{scope}{ending}}}" for scope in (pins, fields) if scope)


def _format_member(name: str, brackets: str, items: Collection[str]) -> str:
    """Formats one member of a YAML flow mapping with its comma, or nothing if it has no items.

    >>> _format_member("absent", "[]", ["/a", "/b"]), _format_member("absent", "[]", [])
    ('absent: [/a, /b], ', '')
    """
    return f"{name}: {brackets[0]}{', '.join(items)}{brackets[1]}, " if items else ""


def _require_loadable(text: str, file: Location) -> None:
    content = text.encode(errors="surrogateescape")
    try:
        validate_rules(parse_content(content, file, _FILE_KIND), f"the {_FILE_KIND} {file}")
    except UsageError as error:
        raise UsageError(f"nothing is accepted, as it would not load: {error}") from None
