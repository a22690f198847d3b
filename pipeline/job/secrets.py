"""The secrets of one run: those of its rules, and those that its report remembers."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache

from pipeline.base import pointers
from pipeline.base.errors import UsageError
from pipeline.base.patterns import Place, literal_path
from pipeline.base.report_format import Secrets, folder_dates, pin_of
from pipeline.base.storage import Location
from pipeline.history.snapshot import Snapshot
from pipeline.read.layout import Feed, Layout
from pipeline.read.records.addresses import Addresses
from pipeline.rules.book import Rulebook
from pipeline.rules.effects import Effects, Outcome
from pipeline.rules.options import Rules
from pipeline.rules.selectors import as_set
from pipeline.secrets.defaults import MAY_BE_A_VARIABLE
from pipeline.secrets.labels import LabelSecrecy
from pipeline.secrets.remembered import carried_on
from pipeline.secrets.secrecy import Secrecy


def secrets_of_run(rules: Rules, report: Location) -> Secrets:
    own = rules.secrets()
    if own.arrays and any(policy.respells_values for _, policy in rules.policies()):
        own = Secrets.of(
            [*own.fields, *_respelled(rules)], rules.not_secret, own.arrays, own.key_rewrites
        )
    both = own
    if folder_dates(report):
        # The folder may have only what a killed run has left.
        with suppress(UsageError):
            both = carried_on(Snapshot.of(report).secrets, own)
    # A pattern that only the report remembers has to follow its keys, too.
    remembered = rules.with_rewritten_keys(both.fields.keys() - own.fields.keys())
    return Secrets.of(
        [*own.fields, *remembered], rules.not_secret, both.arrays or (), both.key_rewrites
    )


def _respelled(rules: Rules) -> Iterator[str]:
    """Readers know nothing of `rewrites`, so they also get the names as paths have them."""
    book = Rulebook(rules)
    for level, (_, policy) in enumerate(rules.policies()):
        ruleset = book.ruleset(as_set([level - 1] if level else []))
        patterns = (pattern for pattern in policy.secret_fields if pattern.startswith("/"))
        yield from (book.place(ruleset, pattern).path for pattern in patterns)


def require_open_ids(labels: LabelSecrecy, layout: Layout, feeds: Iterable[Feed]) -> None:
    """A record that is the document loses its id, which a final `/*` therefore leaves open."""
    addresses = [Addresses(layout, feed) for feed in feeds]
    parts = [(at, pointers.show(part)) for at in addresses for part in at.id]
    for at, pointer in parts:
        paths = list(labels.paths_at(pointer)) if pointer else []
        covers = [labels.secrecy.cover(Place(path)) for path in paths]
        patterns = (pattern for cover in covers for pattern in cover.any_value)
        if any(not (at.is_document and pattern.endswith("/*")) for pattern in patterns):
            raise UsageError(
                f"the id at {pointer} is one of secret_fields, and the report cannot hide ids;"
                " take the id from elsewhere, or narrow the pattern"
            )
        for path in paths or [pointer]:
            if labels.secrecy.cover(Place(path)).names:
                raise UsageError(
                    f"the id at {pointer} is named like a secret, and the report cannot hide ids;"
                    f" take the id from elsewhere, or if it is none, give not_secret: [{path}]"
                )


def pins_of(rules: Rules, secrecy: Secrecy) -> dict[str, str]:
    """Returns a manifest's `pins`. A checksum would help to guess a secret, so that gets none."""

    @cache
    def is_open(path: str, type_: str | None, value: str | None) -> bool:
        if type_ not in ("string", "number"):
            return True
        is_variable = re.search(MAY_BE_A_VARIABLE, path) and not secrecy.shows(path)
        return not (is_variable or secrecy.hides(Place(path), value if type_ == "string" else None))

    return {
        f"{prefix}waivers[{index}]": " ".join(
            pin_of(path, *leaf) for path, leaf in waiver.pins() if is_open(path, *leaf)
        )
        for prefix, policy in rules.policies()
        for index, waiver in enumerate(policy.waivers)
        if waiver.is_pinned
    }


def suspect_patterns(rules: Rules, secrets: Secrets, effects: Effects) -> set[str]:
    """Returns the patterns that have met a secret, and the idle wildcards that might have."""
    wildcards = (
        pattern
        for _, policy in rules.policies()
        for pattern in policy.path_patterns()
        if not literal_path(pattern)
    )
    idle = set(wildcards) - effects.rules(Outcome.MATCHED_PATH) if secrets.fields else set()
    return effects.rules(Outcome.MATCHED_SECRET) | idle
