"""Writes the waivers that accept some problems as they stand. It changes nothing in the report."""

import re
from collections.abc import Iterator, Sequence
from datetime import date
from typing import NamedTuple

from pipeline.query.connection import Warn
from pipeline.query.date_reader import DateReader, Where, ask
from pipeline.query.questions import require_problem
from pipeline.report.tables import MASK
from pipeline.rules.validation import file_rules, parse_content, read_content
from pipeline.rules.values import FILE_ENTRIES
from pipeline.rules.waivers import MOST_IDS
from pipeline.support.errors import UsageError
from pipeline.support.formatting import spelled, yaml_scalar
from pipeline.support.storage import Location
from pipeline.syntax.values import exact_number

HEADER = "# Written by twindiff accept, which may add to this file."
_WHAT = "rules file"
_ALIKE_DEVICES = f"""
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
GROUP BY deviations ORDER BY ids[1] LIMIT {FILE_ENTRIES + 1}"""
_TOO_MANY = (
    f"that takes over {FILE_ENTRIES:,} waivers, the most that rules may have. Values that differ on"
    " so many devices need a tolerance or an ignore, which twindiff suggest drafts"
)
_NOT_FINITE = {"NaN": ".nan", "Infinity": ".inf", "-Infinity": "-.inf"}
_WITH_CONTENT = {"object": "{...}", "array": "[...]"}
_LONGEST_PLAIN_KEY = 1000
"""In YAML, a key of over 1,024 characters needs a question mark before it."""
_LONGEST_NUMBER = 1000


class Deviation(NamedTuple):
    path: str
    type: str | None
    value: str | None
    is_reordered: bool | None

    def obstacle(self) -> str | None:
        """Says what keeps it from being pinned."""
        if self.value == MASK:
            return "a secret"
        if self.is_reordered:
            return "the order of an array"
        number = self.value if self.type == "number" else None
        if number and (len(number) > _LONGEST_NUMBER or exact_number(number) is None):
            return "so large or so long a number"
        return None

    def as_pin(self) -> str:
        key = yaml_scalar(self.path)
        if self.value is None:
            value = _WITH_CONTENT[str(self.type)]
        elif self.type == "string":
            value = yaml_scalar(self.value)
        else:
            value = _NOT_FINITE.get(self.value, self.value)
        return f"{'? ' * (len(key) > _LONGEST_PLAIN_KEY)}{key}: {value}"

    def as_pattern(self) -> str:
        """The number in place of a secret name is in the report alone, so a star stands for it."""
        return yaml_scalar(re.sub("/~#[0-9]+", "/*", self.path.replace("*", "~2")))


class Accepted(NamedTuple):
    text: str
    """The whole rules file."""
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
) -> Accepted:
    """Also writes the file `to`, if given. A `run_date` of None is the newest."""
    if not reason.strip():
        raise UsageError("--reason has to say why the problems are accepted")
    earlier = _earlier_text(to) if to else None
    groups = ask(report, run_date, where, lambda reader: _open_in(reader, problems, until), warn)
    present = set((earlier or "").splitlines())
    lines = [
        line
        for ids, deviations in groups
        for line in _waivers(ids, deviations, reason, until)
        if line not in present
    ]
    text = "\n".join([earlier.rstrip() if earlier else f"{HEADER}\nwaivers:", *lines, ""])
    _require_loadable(text, to or Location.of("accepted.yaml"))
    if to:
        with to.ready_to_write().create(durable=True) as stream:
            stream.write(text.encode())
    return Accepted(
        text,
        deviations=sum(len(ids) * len(deviations) for ids, deviations in groups),
        devices=sum(len(ids) for ids, _ in groups),
    )


def _earlier_text(file: Location) -> str | None:
    if not file.path.lower().endswith((".yaml", ".yml")):
        raise UsageError(f"accept writes YAML, so --to takes a name that ends in .yaml, not {file}")
    if not file.entry():
        return None
    text = read_content(file, _WHAT).decode("utf-8-sig", "surrogateescape")
    if HEADER not in text.splitlines():
        raise UsageError(
            f"accept did not write {file}, and leaves it alone; give --to a file of its own, and"
            " list both under --rules"
        )
    return text


def _open_in(
    reader: DateReader, problems: Sequence[str], until: date | None
) -> list[tuple[list[str], list[Deviation]]]:
    """Returns the ids of the devices that deviate alike, each time with their deviations."""
    if until and until < reader.run_date:
        raise UsageError(f"--until {until} is before the date that is accepted, {reader.run_date}")
    require_problem(reader, *problems)
    groups = reader.db.execute(_ALIKE_DEVICES, {"problems": list(problems)}).fetchall()
    if not groups:
        raise UsageError(f"there is nothing to accept: none of that is open on {reader.run_date}")
    if len(groups) > FILE_ENTRIES:
        raise UsageError(_TOO_MANY)
    return [(ids, [Deviation(*one) for one in deviations]) for ids, deviations in groups]


def _waivers(
    ids: Sequence[str], deviations: Sequence[Deviation], reason: str, until: date | None
) -> Iterator[str]:
    """Yields a line for what can be pinned, and one for what cannot."""
    pinned = [one for one in deviations if not one.obstacle()]
    others = [one for one in deviations if one.obstacle()]
    if others and not until:
        raise UsageError(
            f"{spelled(others[0].path)} on {spelled(ids[0])} cannot be pinned, as it is"
            f" {others[0].obstacle()}; give --until DATE, to accept any value there until then"
        )
    pins = _flow("observed", "{}", [one.as_pin() for one in pinned if one.type])
    pins += _flow("absent", "[]", [yaml_scalar(one.path) for one in pinned if not one.type])
    fields = _flow("fields", "[]", list(dict.fromkeys(one.as_pattern() for one in others)))
    ending = f"{f'until: {until}, ' if until else ''}reason: {yaml_scalar(reason)}"
    for start in range(0, len(ids), MOST_IDS):
        whom = _flow("ids", "[]", list(map(yaml_scalar, ids[start : start + MOST_IDS])))
        yield from (f"  - {{{whom}{what}{ending}}}" for what in (pins, fields) if what)


def _flow(name: str, brackets: str, items: Sequence[str]) -> str:
    """Returns a member and its comma, or nothing if it has no items.

    >>> _flow("absent", "[]", ["/a", "/b"]), _flow("absent", "[]", [])
    ('absent: [/a, /b], ', '')
    """
    return f"{name}: {brackets[0]}{', '.join(items)}{brackets[1]}, " if items else ""


def _require_loadable(text: str, file: Location) -> None:
    content = text.encode(errors="surrogateescape")
    try:
        file_rules(parse_content(content, file, _WHAT), f"the {_WHAT} {file}")
    except UsageError as error:
        raise UsageError(f"nothing is accepted, as it would not load: {error}") from None
