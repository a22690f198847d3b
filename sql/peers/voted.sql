-- One row is a place, and what its group agrees on there tonight. The first line that fits holds.
-- Where it agrees on no value, `commonest` still has the leaf that most devices have.
WITH winners AS MATERIALIZED (
    SELECT place, unnest(arg_max(struct_pack(meaning, alike), alike))
    FROM (
        SELECT place, meaning, alike FROM modes
        UNION ALL
        SELECT place, meaning, alike FROM near_medians JOIN places USING (place) WHERE alike >= most
    )
    GROUP BY place
),

-- Of 4 and 4.0, the target is the spelling that more devices have.
spellings AS (
    SELECT place, arg_min(struct_pack(type, value), (-devices, value, type)) AS commonest
    FROM (
        SELECT place, type, value, sum(devices) AS devices
        FROM ballots SEMI JOIN winners USING (place, meaning)
        GROUP BY ALL
    )
    GROUP BY place
),

elements AS (
    SELECT group_id, path AS element, regexp_replace(path, '/[^/]*$', '') AS array_path, has_secret_name
    FROM places
    WHERE has_secret_name OR regexp_matches(path, '/~#[0-9]+$')
),

-- An element that a secret names is shown with a number, after those of its array that have no name.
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
        SELECT place, group_id, string_split(path, '/') AS parts, generate_subscripts(parts, 1) AS depth
        FROM (FROM places WHERE names <> 0) SEMI JOIN numbered USING (group_id)
    )
),

renamed AS (
    SELECT place, string_agg(coalesce(number, parts[depth]), '/' ORDER BY depth) AS numbered_path
    FROM segments LEFT JOIN numbered USING (group_id, element)
    GROUP BY place
    HAVING count(number) > 0
)

SELECT
    group_id,
    path,
    numbered_path,
    CASE
        WHEN devices - holders >= most THEN 'absent'
        WHEN alike >= most THEN 'value'
        WHEN greatest(objects, arrays) >= most THEN 'container'
        WHEN leaves >= most THEN 'present'
        ELSE 'nothing'
    END AS agreed,
    CASE agreed
        WHEN 'absent' THEN devices - holders
        WHEN 'value' THEN alike
        WHEN 'container' THEN greatest(objects, arrays)
        WHEN 'present' THEN leaves
    END AS agreeing,
    if(objects > arrays, 'object', 'array') AS container_type,
    CASE agreed WHEN 'container' THEN container_type WHEN 'value' THEN commonest.type END AS type,
    if(agreed = 'value', commonest.value, NULL) AS value,
    commonest,
    2 * holders > devices AS is_common,
    holders > leaves AS has_content,
    distinct_values,
    names,
    folded,
    is_secret,
    has_secret_name
FROM places
LEFT JOIN (SELECT place, distinct_values FROM modes) USING (place)
LEFT JOIN winners USING (place)
LEFT JOIN spellings USING (place)
LEFT JOIN renamed USING (place)
