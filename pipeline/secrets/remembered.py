"""The secrets of a whole report. Each run keeps earlier patterns until `not_secret` names them.

>>> named = Secrets.of(["/door"], not_secret=[])
>>> list(merge_secrets(named, Secrets.of([], not_secret=[])).fields)
['/door']
>>> list(merge_secrets(named, Secrets.of([], not_secret=["/door"])).fields)
[]
"""

import hashlib
from collections.abc import Iterable
from functools import reduce

import msgspec

from pipeline.report.format import Manifest, Secrets


def merge_secrets(earlier: Secrets, later: Secrets) -> Secrets:
    """Returns the later secrets plus the earlier patterns that `not_secret` does not name."""
    released = {pattern.casefold() for pattern in later.not_secret or ()}
    dropped = [
        pattern
        for pattern in earlier.fields
        if pattern not in later.fields and pattern.casefold() not in released
    ]
    # Rules that have lost a pattern may also have lost the `arrays` whose element names it uses.
    arrays = [*(later.arrays or ()), *((earlier.arrays or ()) if dropped else ())]
    rewrites = [*later.key_rewrites, *earlier.key_rewrites]
    return Secrets.of([*later.fields, *dropped], later.not_secret or (), arrays, rewrites)


def secrets_of_report(manifests: Iterable[Manifest]) -> Secrets:
    """Merges manifests, oldest first. So a backfill can add a secret, but never remove one."""
    return reduce(merge_secrets, (manifest.secrets for manifest in manifests), Secrets.of([], []))


def have_secrets_grown(now: Secrets, since: Secrets) -> bool:
    """Whether data that was masked under `since` may hold a value that is secret `now`."""
    return (
        have_defaults_grown(now, since)
        or not now.fields.keys() <= since.fields.keys()
        or not set(now.arrays or ()) <= set(since.arrays or ())
        or not set(now.key_rewrites) <= set(since.key_rewrites)
    )


def have_defaults_grown(now: Secrets, since: Secrets) -> bool:
    """Whether `since` predates the defaults, or has a `not_secret` pattern that `now` lacks."""
    return since.not_secret is None or not set(since.not_secret) <= set(now.not_secret or ())


def fingerprint(secrets: Secrets) -> str:
    return hashlib.sha256(msgspec.json.encode(secrets)).hexdigest()[:12]
