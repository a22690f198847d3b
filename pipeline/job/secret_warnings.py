"""What a run has to say about secrets."""

from collections.abc import Iterator

from pipeline.base.figures import some_of
from pipeline.base.vocabulary import MASK
from pipeline.history.masking import newest_date_that_holds
from pipeline.job.counts import RunTally
from pipeline.job.preflight import CheckedJob, newest_manifest


def about_the_secrets(checked: CheckedJob, tally: RunTally) -> Iterator[str]:
    secrets = checked.redactor.secrets(tally.pairs.secret_labels)
    for name in secrets.labels:
        yield f"the label {name} may hold a value of secret_fields, so it is shown as {MASK}"
    newest = newest_manifest(checked.report)
    masked_so_far = newest.secrets.fields if newest else {}
    if dropped := [pattern for pattern in masked_so_far if pattern not in secrets.fields]:
        yield (
            f"the newest run masked {some_of(dropped)}, which these rules no longer list under"
            " secret_fields, so such values may be stored in clear; if that is a mistake, restore"
            " the entry and run this date again"
        )
    if secrets.fields and (
        day := newest_date_that_holds(secrets, checked.report, checked.run_date)
    ):
        yield (
            f"older dates still hold values that are secret now, most lately {day}; html, summary,"
            " problems and show mask them, but a query does not: run those dates again, or prune"
            " them"
        )
