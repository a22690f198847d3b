-- One row is a group that votes and a path, with its target: tonight's vote, or the one that is held.
-- The report stores a secret target masked, so tonight's commonest value is held instead.
WITH joined AS (
    SELECT
        *,
        outcome IS NOT DISTINCT FROM 'held' AS is_held,
        if(earlier_value = '***', commonest, {type: earlier_type, value: earlier_value}) AS held
    FROM (SELECT * RENAME (names AS voted_names, folded AS voted_folded) FROM voted)
    FULL JOIN (SELECT * EXCLUDE (agreed, type, value) FROM outcomes) USING (group_id, path)
)

SELECT
    group_id,
    path,
    numbered_path,
    CASE
        WHEN NOT is_held THEN coalesce(agreed, 'absent')
        WHEN held IS NULL THEN 'present'
        ELSE earlier_agreed
    END AS agreed,
    if(is_held, held.type, type) AS type,
    if(is_held, held.value, value) AS value,
    if(is_held, NULL, coalesce(agreeing, if(agreed IS NULL, devices, NULL))) AS agreeing,
    if(is_held, coalesce(held_since, tonight()), NULL) AS held_since,
    if(is_held, last_agreed, tonight()) AS last_agreed,
    if(is_held, NULL, outcome) AS change,
    waiver,
    distinct_values,
    needs_all,
    coalesce(voted_names, names) AS names,
    coalesce(voted_folded, folded) AS folded,
    coalesce(is_secret, false) AS is_secret,
    coalesce(has_secret_name, false) AS has_secret_name
FROM joined
JOIN groups USING (group_id)
WHERE agreed IS NOT NULL OR outcome IN ('held', 'moved', 'accepted')
