-- One row is a group, with the problem that it is like. The wider group has the higher id.
WITH counted AS MATERIALIZED (
    SELECT
        kind, topic, shared,
        count(*) AS devices,
        min(lot) AS lot,
        min(size) AS mildest,
        max(size) AS worst,
        max(moved_from) AS moved_from
    FROM grouped
    GROUP BY kind, topic, shared
),

-- Devices go on from a rollout only to a later one: a target that moves again is another.
likes AS (
    SELECT kind, arg_min(problem_id, (-holders, opened, problem_id)) AS like_id
    FROM counted
    JOIN traits ON traits.topic = counted.topic AND traits.value IS NOT DISTINCT FROM shared
    WHERE coalesce(opened > moved_from, true)
        AND coalesce(counted.mildest <= 3 * traits.worst AND 3 * counted.worst >= traits.mildest, true)
    GROUP BY kind
)

SELECT
    kind,
    row_number() OVER (ORDER BY devices, lot) AS group_id,
    devices,
    like_id,
    coalesce(mildest < 3, false) AS is_mild,
    is_mild AND like_id IS NOT NULL AS is_known_noise
FROM counted
LEFT JOIN likes USING (kind)
