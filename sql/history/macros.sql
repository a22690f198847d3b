-- A side of a leaf as text that is equal for equal values: 4.0 is 4, and "4" is not.
CREATE MACRO spelled(type, value) AS type || ':' || if(
    type = 'number' AND suffix(value, '0') AND contains(value, '.'),
    regexp_replace(value, '\.0+$|(\.[0-9]*[1-9])0+$', '\1'),
    value
);
CREATE MACRO target_of(leaf) AS spelled(leaf.target_type, leaf.target_value);
CREATE MACRO observed_of(leaf) AS spelled(leaf.observed_type, leaf.observed_value);

-- A number within the bounds of an expectation has no delta.
CREATE MACRO distance_of(leaf) AS abs(coalesce(leaf.delta, if(
    leaf.target_type = 'number' AND leaf.observed_type = 'number',
    try_cast(leaf.observed_value AS DECIMAL(37, 20)) - try_cast(leaf.target_value AS DECIMAL(37, 20)),
    NULL
)::DOUBLE));

CREATE MACRO masked_if(is_secret, value) AS if(is_secret AND value NOT IN ('{}', '[]'), '***', value);
