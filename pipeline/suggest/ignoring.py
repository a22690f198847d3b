"""The entry for a value that changes all the time."""

import numpy as np

from pipeline.base.figures import counted, spelled, typed
from pipeline.base.vocabulary import MASK
from pipeline.suggest.differing import Values
from pipeline.suggest.names import first_secret_name
from pipeline.suggest.proposals import (
    Proposal,
    about,
)

_CENTURY = 100 * 365 * 86_400


def ignoring(values: Values) -> Proposal:
    """Ignoring would also hide a device that lacks the value. If one does, any value is allowed."""
    group, counts = values.group, values.group.counts
    evidence = f"{about(values.share)} differ from their target, with {_seen(values)} in the sample"
    evidence += ". Hides any value here"
    if values.always_change and (counts.missing or counts.unexpected or counts.mismatched):
        evidence += ", but not one that is missing or of another type"
        option, members = _any_of_its_type(values)
    else:
        option, members = "ignore_fields", {}
    return Proposal(option, group.pattern, f"{evidence}.", members, allows_any_value=True)


def _any_of_its_type(values: Values) -> tuple[str, dict[str, object]]:
    if values.kind == "strings":
        return "expect", {"matches": "(?s).*"}
    if values.kind == "times":
        return "tolerances", {"tolerance_seconds": _CENTURY}
    # A ratio of 1 allows any two numbers of one sign.
    if (np.sign(values.numbers("target_number")) * values.numbers("observed_number") < 0).any():
        return "tolerances", {"tolerance_ratio": 1, "min_abs": 2 * int(values.size.max()) + 2}
    return "tolerances", {"tolerance_ratio": 1}


def _seen(values: Values) -> str:
    example = values.rows.row(0, named=True)
    if (
        values.distinct > 1
        or first_secret_name(example["path"])
        or example["observed_value"] == MASK
    ):
        return counted(values.distinct, "value")
    return f"the one value {typed(example['observed_type'], spelled(example['observed_value']))}"
