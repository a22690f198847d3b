-- One row is a place, and what its group agrees on there. The first line that fits holds.
WITH winners AS MATERIALIZED (
    SELECT place, meaning, alike
    FROM (SELECT place, meaning, alike FROM modes UNION ALL FROM near_medians)
    JOIN (SELECT place, most FROM places) USING (place)
    WHERE alike >= most
),

-- Of 4 and 4.0, the target is the spelling that more devices have.
spellings AS (
    SELECT place, unnest(arg_min(struct_pack(type, value), (-devices, value, type)))
    FROM (
        SELECT place, type, value, sum(devices) AS devices
        FROM ballots SEMI JOIN winners USING (place, meaning)
        GROUP BY ALL
    )
    GROUP BY place
)

SELECT
    group_id,
    path,
    CASE
        WHEN devices - holders >= most THEN 'absent'
        WHEN alike IS NOT NULL THEN 'value'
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
    if(agreed = 'container', if(objects > arrays, 'object', 'array'), spellings.type) AS type,
    value,
    distinct_values,
    most = devices AS needs_all,
    names,
    folded,
    is_secret,
    has_secret_name
FROM places
LEFT JOIN (SELECT place, distinct_values FROM modes) USING (place)
LEFT JOIN winners USING (place)
LEFT JOIN spellings USING (place)
