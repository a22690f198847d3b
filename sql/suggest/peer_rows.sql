-- One row is a leaf in an array, on a device that deviates from its peers in some array. One device
-- may be all the evidence, so devices that lack a leaf or have an extra leaf are sampled first.
-- A report need not hold the rows in tolerance, so the group's targets stand in for missing rows.
WITH elements AS (
    FROM leaves SEMI JOIN (FROM folded WHERE is_element) USING (path) SEMI JOIN compared USING (doc_id)
),

chosen AS MATERIALIZED (
    SELECT doc_id, [labels[name] FOR name IN $by::VARCHAR[]] AS group_key
    FROM compared JOIN (
        SELECT doc_id, bool_or(status IN ('missing_in_observed', 'unexpected_in_observed')) AS is_uneven
        FROM elements WHERE deviates GROUP BY doc_id
    ) USING (doc_id)
    ORDER BY is_uneven DESC, hash(doc_id), doc_id
    LIMIT $count
),

reported AS MATERIALIZED (
    SELECT doc_id, path, deviates, delta, target_type, target_value, observed_type, observed_value
    FROM elements SEMI JOIN chosen USING (doc_id)
),

-- Groups whose labels are masked cannot be told apart.
agreed AS (
    SELECT doc_id, path, false AS deviates, target_type, target_value,
        target_type AS observed_type, target_value AS observed_value
    FROM peer_paths JOIN chosen ON map_values(labels) = group_key
    WHERE agreed = 'value' AND NOT list_contains(group_key, '***')
)

SELECT * EXCLUDE (pattern, is_element) RENAME (doc_id AS device)
FROM (FROM reported UNION ALL BY NAME FROM agreed ANTI JOIN reported USING (doc_id, path))
JOIN folded USING (path)
WHERE is_element
