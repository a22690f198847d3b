-- One row is something that a live problem takes in: at a topic, one value, or with NULL any other
-- whose size is in range. A problem takes in new devices for 7 days after its last, and a rollout
-- takes its own value for as long as it lives.
WITH counted AS (
    SELECT
        problem_id,
        opened,
        is_rollout,
        is_spreading,
        topic_of(is_rollout, path, status) AS topic,
        value_of(is_rollout, target_value, observed_value, size) AS value,
        count(*) AS holders,
        min(size) FILTER (NOT is_rollout) AS mildest,
        max(size) FILTER (NOT is_rollout) AS worst
    FROM members
    WHERE (is_spreading OR is_rollout) AND topic IN (SELECT topic FROM unsettled WHERE NOT stays)
    GROUP BY ALL
)

SELECT problem_id, opened, topic, value, holders, NULL AS mildest, NULL AS worst
FROM counted
QUALIFY value IS NOT NULL AND (
    4 * holders >= sum(holders) OVER (PARTITION BY problem_id, topic)
    OR (holders >= 10 AND counted.worst IS NULL AND NOT is_rollout)
)

UNION ALL

SELECT problem_id, opened, topic, NULL, sum(holders), min(mildest), max(worst)
FROM counted
WHERE is_spreading
GROUP BY ALL
HAVING max(worst) IS NOT NULL
    OR 5 * max(if(value IS NULL, 0, holders)) < 4 * sum(holders)
