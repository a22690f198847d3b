"""A report's secrets. Each run hands on the earlier patterns, until `not_secret` names one.

>>> named = Secrets.of(["/door"], not_secret=[])
>>> list(carried_on(named, Secrets.of([], not_secret=[])).fields)
['/door']
>>> list(carried_on(named, Secrets.of([], not_secret=["/door"])).fields)
[]
"""

import hashlib
from collections.abc import Iterable
from functools import reduce

import msgspec

from pipeline.report.format import Manifest, Secrets


def carried_on(earlier: Secrets, later: Secrets) -> Secrets:
    """Returns the later secrets, and the earlier patterns that `not_secret` does not name."""
    released = {pattern.casefold() for pattern in later.not_secret or ()}
    dropped = [
        pattern
        for pattern in earlier.fields
        if pattern not in later.fields and pattern.casefold() not in released
    ]
    # Rules that have lost a pattern may also have lost the `arrays` whose names it spells.
    arrays = [*(later.arrays or ()), *((earlier.arrays or ()) if dropped else ())]
    rewrites = [*later.key_rewrites, *earlier.key_rewrites]
    return Secrets.of([*later.fields, *dropped], later.not_secret or (), arrays, rewrites)


def secrets_of_report(manifests: Iterable[Manifest]) -> Secrets:
    """Takes them oldest first. So a backfill can name a secret for all dates, but show none."""
    return reduce(carried_on, (manifest.secrets for manifest in manifests), Secrets.of([], []))


def have_grown(now: Secrets, since: Secrets) -> bool:
    """Whether what was masked under some secrets may hold a value that is secret now."""
    return (
        have_defaults_grown(now, since)
        or not now.fields.keys() <= since.fields.keys()
        or not set(now.arrays or ()) <= set(since.arrays or ())
        or not set(now.key_rewrites) <= set(since.key_rewrites)
    )


def have_defaults_grown(now: Secrets, since: Secrets) -> bool:
    """Whether there were no defaults then, or `not_secret` had a pattern that it has lost."""
    return since.not_secret is None or not set(since.not_secret) <= set(now.not_secret or ())


def fingerprint(secrets: Secrets) -> str:
    return hashlib.sha256(msgspec.json.encode(secrets)).hexdigest()[:12]
