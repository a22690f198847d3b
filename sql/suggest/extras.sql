-- One row is a wanted path, its unexpected leaves that deviate, and whether a few have another value
-- than the rest. Where most values are rare, as serial numbers are, none stands apart.
WITH uses AS (
    SELECT pattern, count(*) AS devices, devices < $a_few * sum(devices) OVER (PARTITION BY pattern) AS is_rare
    FROM leaves JOIN folded USING (path) SEMI JOIN compared USING (doc_id)
    WHERE deviates AND target_type IS NULL AND list_contains($wanted::VARCHAR[], pattern)
    GROUP BY pattern, observed_value
)

SELECT pattern, sum(devices), sum(devices * is_rare::INT) BETWEEN 1 AND sum(devices) / 2
FROM uses
GROUP BY pattern
ORDER BY pattern
