"""Says in SQL how the two sides of a row differ, for the sample and for the final count alike."""

from pipeline.rules.checks.numeric_strings import JSON_NUMBER
from pipeline.rules.checks.timestamps import RFC_3339


def _both(condition: str) -> str:
    return f"({condition.format('target')}) AND ({condition.format('observed')})"


def _both_match(expression: str) -> str:
    return _both(
        f"regexp_matches({{0}}_value, '{expression.replace('{', '{{').replace('}', '}}')}')"
    )


_ARE_EMPTY = _both(
    "coalesce({0}_type, 'null') = 'null' OR {0}_value = '' "
    "OR ({0}_type IN ('object', 'array') AND {0}_value IS NOT NULL)"
)
_DESCRIBED = f"""
SELECT *,
    try_cast(target_value AS DOUBLE) AS target_number,
    try_cast(observed_value AS DOUBLE) AS observed_number,
    CASE
        WHEN {_both("{0}_type = 'number'")} THEN 'numbers'
        WHEN delta IS NOT NULL AND observed_number IS NOT NULL THEN 'numbers'
        WHEN isfinite(observed_number - target_number) AND {_both_match(JSON_NUMBER)} THEN 'quoted'
        WHEN {_both_match(RFC_3339)} THEN 'times'
        WHEN {_both("{0}_type = 'string'")} THEN 'strings'
    END AS kind,
    CASE
        WHEN delta IS NOT NULL THEN delta
        WHEN kind = 'quoted' THEN observed_number - target_number
        WHEN kind = 'times' THEN 1e-6 * (
            epoch_us(try_cast(observed_value AS TIMESTAMPTZ))
            - epoch_us(try_cast(target_value AS TIMESTAMPTZ))
        )
    END AS distance,
    CASE
        WHEN NOT deviates OR delta IS NOT NULL THEN NULL
        WHEN kind = 'quoted' AND distance = 0 THEN 'numeric_strings'
        WHEN kind = 'strings' AND target_value <> observed_value
            AND lower(target_value) = lower(observed_value) THEN 'case_insensitive_fields'
        WHEN {_ARE_EMPTY} THEN 'empty_equals_absent'
    END AS spelling
FROM """


def described(leaves: str) -> str:
    """Adds to rows of `leaves` the `kind` of their two values and the `distance` between them.

    Where they are one value in two ways, `spelling` is the option under which they would agree.
    """
    return f"({_DESCRIBED}({leaves}))"
