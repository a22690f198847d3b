-- One row is a group and a path of the date before, except paths that were absent and not held.
-- Groups with a masked label are left out, as they cannot be told apart.
SELECT
    map_values(labels) AS group_key,
    labels,
    path,
    agreed,
    target_type AS type,
    target_value AS value,
    held_since,
    coalesce(last_agreed, $1) AS last_agreed
FROM stored_paths
WHERE (agreed <> 'absent' OR held_since IS NOT NULL) AND NOT list_contains(group_key, '***')
