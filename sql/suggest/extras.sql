-- One row is an extra that enough devices have: those devices, its deviations, and whether a few have
-- another value than the rest. Where most values are rare, as serial numbers are, none stands apart.
-- An extra that is always empty has no row. empty_equals_absent quiets it, and hides no later content.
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
    count(*) FILTER (is_rare) BETWEEN 1 AND count(*) / 2 AS has_strays
FROM found
GROUP BY extra
HAVING devices >= $fewest AND deviations > 0 AND NOT bool_and(is_empty)
ORDER BY extra
