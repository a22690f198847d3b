-- A side of a leaf as text that is equal for equal values: 4.0 is 4, and "4" is not.
CREATE MACRO spelled(type, value) AS type || ':' || if(
    type = 'number' AND suffix(value, '0') AND contains(value, '.'),
    regexp_replace(value, '\.0+$|(\.[0-9]*[1-9])0+$', '\1'),
    value
);
CREATE MACRO target_of(leaf) AS spelled(leaf.target_type, leaf.target_value);
CREATE MACRO observed_of(leaf) AS spelled(leaf.observed_type, leaf.observed_value);

-- Only peers ask for a path without giving it a value or a condition.
CREATE MACRO lacks_what_most_have(leaf) AS
    coalesce(leaf.status = 'missing_in_observed', false) AND coalesce(leaf.target_type, leaf.expected) IS NULL;
-- Whether peers ask nothing of a path that could tell if an earlier deviation there was repaired.
CREATE MACRO is_unasked(agreed, earlier) AS earlier.expected IS NULL
    AND (agreed = 'nothing' OR (agreed = 'present' AND NOT lacks_what_most_have(earlier)));
-- The row of an `ordered` array has no values, so it does not tell which side has moved.
CREATE MACRO is_reordered(leaf) AS
    leaf.target_type = 'array' AND leaf.observed_type = 'array' AND leaf.target_value IS NULL AND leaf.expected IS NULL;
CREATE MACRO unnumbered(path) AS regexp_replace(path, '/~#[0-9]+', '/~#', 'g');

-- A number within the bounds of an expectation has no delta.
CREATE MACRO distance_of(leaf) AS abs(coalesce(leaf.delta, if(
    leaf.target_type = 'number' AND leaf.observed_type = 'number',
    try_cast(leaf.observed_value AS DECIMAL(37, 20)) - try_cast(leaf.target_value AS DECIMAL(37, 20)),
    NULL
)::DOUBLE));

-- How far off a reading is, in allowances. A bound has none, so a twentieth of it stands in:
-- 9.5 against at most 4.5 has the size 1 + 5 / 0.225. What is no reading has no size.
CREATE MACRO size_of(leaf) AS CASE
    WHEN leaf.delta IS NULL OR isnan(leaf.delta) THEN NULL
    WHEN leaf.allowed > 0 THEN least(greatest(abs(leaf.delta) / leaf.allowed, 1), 1e300)
    WHEN leaf.expected IS NOT NULL THEN least(1e300, 1 + abs(leaf.delta) / coalesce(
        nullif(abs(try_cast(leaf.observed_value AS DOUBLE) - leaf.delta) / 20, 0), 1
    ))
END;

-- What deviations must share to be alike. A moved target goes by its path and its new value,
-- whatever the devices have. Secrets are not known to be equal, and mild readings are so by chance.
CREATE MACRO topic_of(is_move, path, status) AS hash(path, if(is_move, NULL, status));
CREATE MACRO value_of(is_move, target, observed, size) AS nullif(
    hash(CASE WHEN is_move THEN target WHEN size < 3 THEN NULL ELSE nullif(observed, '***') END),
    hash(NULL::VARCHAR)
);
