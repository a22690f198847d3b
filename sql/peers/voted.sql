-- One row is a group's path, and what the group has `agreed` on there tonight.
-- Where the group agrees on no value, `commonest` still has the leaf that most devices have.
WITH winners AS MATERIALIZED (
    SELECT place_id, unnest(arg_max(struct_pack(meaning, votes), votes))
    FROM (
        SELECT place_id, meaning, votes FROM modes
        UNION ALL
        SELECT place_id, meaning, votes FROM near_medians JOIN places USING (place_id) WHERE votes >= quorum
    )
    GROUP BY place_id
),

-- Of 4 and 4.0, the target is the spelling that more devices have.
spellings AS (
    SELECT place_id, arg_min(struct_pack(type, value), (-devices, value, type)) AS commonest
    FROM (
        SELECT place_id, type, value, sum(devices) AS devices
        FROM ballots SEMI JOIN winners USING (place_id, meaning)
        GROUP BY ALL
    )
    GROUP BY place_id
),

elements AS (
    SELECT group_id, path AS element, regexp_replace(path, '/[^/]*$', '') AS array_path, has_secret_name
    FROM places
    WHERE has_secret_name OR regexp_matches(path, '/~#[0-9]+$')
),

-- An element whose name is secret is shown with a number, counted on from the array's unnamed elements.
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
        SELECT place_id, group_id, string_split(path, '/') AS parts, generate_subscripts(parts, 1) AS depth
        FROM (FROM places WHERE names <> 0) SEMI JOIN numbered USING (group_id)
    )
),

renamed AS (
    SELECT place_id, string_agg(coalesce(number, parts[depth]), '/' ORDER BY depth) AS numbered_path
    FROM segments LEFT JOIN numbered USING (group_id, element)
    GROUP BY place_id
    HAVING count(number) > 0
)

SELECT
    group_id,
    path,
    numbered_path,
    CASE
        WHEN devices - holders >= quorum THEN 'absent'
        WHEN votes >= quorum THEN 'value'
        WHEN greatest(objects, arrays) >= quorum THEN 'container'
        WHEN leaves >= quorum THEN 'present'
        ELSE 'nothing'
    END AS agreed,
    CASE agreed
        WHEN 'absent' THEN devices - holders
        WHEN 'value' THEN votes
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
LEFT JOIN (SELECT place_id, distinct_values FROM modes) USING (place_id)
LEFT JOIN winners USING (place_id)
LEFT JOIN spellings USING (place_id)
LEFT JOIN renamed USING (place_id)
