"""Proposes `secret_fields` for the keys that are named like secrets."""

from collections import Counter
from collections.abc import Iterator

from pipeline.base.figures import counted
from pipeline.base.patterns import Place
from pipeline.base.secrecy import Secrecy
from pipeline.suggest.names import MAY_BE_SECRET, first_secret_name
from pipeline.suggest.proposals import Proposal
from pipeline.suggest.survey import Survey

_MOST_PATHS = 200_000
_MOST_NAMES = 50
_LONGEST_NAME = 200


def secrets(survey: Survey) -> Iterator[Proposal]:
    secrecy = Secrecy(survey.manifest.secrets.fields)
    found = survey.db.execute(
        "SELECT path, on_both_sides + missing + unexpected AS rows FROM families"
        f" WHERE regexp_matches(lower(path), ?) ORDER BY rows DESC, path LIMIT {_MOST_PATHS}",
        [MAY_BE_SECRET],
    )
    rows: Counter[str] = Counter()
    for path, count in found.fetchall():
        name = first_secret_name(path)
        if name and len(name) <= _LONGEST_NAME and not secrecy.hides(Place(path)):
            rows[name] += count
    for name, count in rows.most_common(_MOST_NAMES):
        evidence = (
            f"It is named like a secret. Masks the values of {counted(count, 'leaf', 'leaves')}."
        )
        yield Proposal("secret_fields", f"**/{name}", evidence)
