-- One row is one of the report's table: a group and a path that is a leaf somewhere, less secrets.
WITH elements AS (
    SELECT group_id, path AS element, regexp_replace(path, '/[^/]*$', '') AS array_path, has_secret_name
    FROM decided
    WHERE has_secret_name OR regexp_matches(path, '/~#[0-9]+$')
),

-- An element that a secret names gets a number, after those of its array that have no name.
numbered AS MATERIALIZED (
    SELECT
        group_id,
        element,
        '~#' || row_number() OVER (
            PARTITION BY group_id, array_path ORDER BY has_secret_name, element
        ) AS number
    FROM elements
    QUALIFY has_secret_name
),

segments AS (
    SELECT *, array_to_string(parts[:depth], '/') AS element
    FROM (
        SELECT group_id, path, string_split(path, '/') AS parts, generate_subscripts(parts, 1) AS depth
        FROM (FROM decided WHERE names <> 0) SEMI JOIN numbered USING (group_id)
    )
),

renamed AS (
    SELECT group_id, path, string_agg(coalesce(number, parts[depth]), '/' ORDER BY depth) AS shown
    FROM segments LEFT JOIN numbered USING (group_id, element)
    GROUP BY group_id, path
)

SELECT
    labels,
    coalesce(shown, path) AS path,
    agreed,
    if(is_secret AND type NOT IN ('object', 'array'), '***', value) AS target_value,
    devices,
    agreeing,
    distinct_values
FROM decided
JOIN groups USING (group_id)
LEFT JOIN renamed USING (group_id, path)
WHERE distinct_values IS NOT NULL
