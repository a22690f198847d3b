-- One row is a wanted leaf that is not waived, and how its value has changed since the date before.
-- An element may have had another index or name then, so in an array any path of its family counts.
WITH tonight AS (
    SELECT *, hash(if(is_element, family, path), observed_value) AS value_hash
    FROM leaves
    JOIN folded USING (path)
    JOIN (SELECT doc_id, own_rules, labels::JSON::VARCHAR AS labels FROM compared) USING (doc_id)
    WHERE waiver IS NULL AND $wanted
),

before AS MATERIALIZED (
    SELECT doc_id, family, hash(if(is_element, family, path), observed_value) AS value_hash,
        try_cast(observed_value AS DOUBLE) AS number,
        observed_value IS DISTINCT FROM target_value AS is_off
    FROM earlier JOIN folded USING (path)
    WHERE observed_type IS NOT NULL AND $wanted_before
)

SELECT
    doc_id, path, pattern, family, own_rules, labels, status, deviates,
    target_type, target_value, observed_type, observed_value, delta, allowed, unit, rule,
    if(totals.doc_id IS NULL, NULL, same.doc_id IS NULL) AS has_moved,
    total_before,
    was_off
FROM tonight
LEFT JOIN (
    SELECT doc_id, family, sum(number) AS total_before, bool_or(is_off) AS was_off FROM before GROUP BY ALL
) totals USING (doc_id, family)
LEFT JOIN (SELECT DISTINCT doc_id, value_hash FROM before) same USING (doc_id, value_hash)
