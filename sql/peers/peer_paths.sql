-- One row is a group and a path that is a leaf on one of its devices, or whose target is held or has
-- changed. This is the report's table `peer_paths`, with secret values masked.
SELECT
    labels,
    coalesce(numbered_path, path) AS path,
    agreed,
    if(is_secret AND type NOT IN ('object', 'array'), '***', value) AS target_value,
    devices,
    agreeing,
    coalesce(distinct_values, 0) AS distinct_values,
    type AS target_type,
    held_since,
    last_agreed,
    change,
    waiver
FROM decided
JOIN groups USING (group_id)
WHERE distinct_values IS NOT NULL OR held_since IS NOT NULL OR change IN ('moved', 'accepted')

UNION ALL BY NAME

-- A group that does not vote tonight keeps its earlier targets.
SELECT
    labels,
    path,
    agreed,
    value AS target_value,
    0 AS devices,
    0 AS distinct_values,
    coalesce(type, if(agreed = 'value', likely_type(value, NULL), NULL)) AS target_type,
    coalesce(held_since, tonight()) AS held_since,
    last_agreed
FROM earlier_paths
ANTI JOIN groups USING (group_key)
QUALIFY tonight() - max(last_agreed) OVER (PARTITION BY group_key) <= max_days_without_vote()
