-- One row is a group and a path of the date before, but for the paths that were simply absent.
-- A group whose label is secret cannot be told from any other.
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
