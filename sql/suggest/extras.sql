-- One row is an extra (a path that no target has) that enough devices report, with its counts.
-- has_rare_values: a few devices differ from the rest. False where most values are rare, as serials are.
-- An extra that is always empty has no row: empty_equals_absent quiets it without hiding later content.
WITH found AS (
    SELECT extra, doc_id, deviates, observed_value,
        count(*) OVER (PARTITION BY extra, observed_value) < $a_few * count(*) OVER (PARTITION BY extra) AS is_rare,
        observed_type IN ('null', 'object', 'array') OR observed_value = '' AS is_empty
    FROM leaves JOIN extras USING (path) SEMI JOIN compared USING (doc_id)
    WHERE target_type IS NULL
)

SELECT
    extra,
    count(DISTINCT doc_id) AS devices,
    count(*) FILTER (deviates) AS deviations,
    count(*) FILTER (is_rare) BETWEEN 1 AND count(*) / 2 AS has_rare_values
FROM found
GROUP BY extra
HAVING devices >= $min_devices AND deviations > 0 AND NOT bool_and(is_empty)
ORDER BY extra
