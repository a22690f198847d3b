-- One row is a problem that is open, closed within 7 days, or has a device that may yet return.
-- `state` is NULL if it closed on an earlier date. The endings are counted since it last opened.
-- Its cause is `target` for a rollout, and `peers` where the target moved with a majority.
WITH held AS (
    SELECT problem_id, bool_or(change IS NOT NULL) AS is_open
    FROM drift
    WHERE deviates AND problem_id IS NOT NULL
    GROUP BY problem_id
),

ended AS (
    SELECT
        previous_problem_id AS problem_id,
        count(*) AS endings,
        count(*) FILTER (ending = 'device') AS by_device,
        count(*) FILTER (ending = 'target') AS by_target,
        count(*) FILTER (ending = 'rules') AS by_rules
    FROM drift
    WHERE ending IS NOT NULL
    GROUP BY ALL
),

stated AS (
    SELECT
        *,
        held.problem_id IS NOT NULL AS is_held,
        CASE
            WHEN reopenings IS NULL THEN 'opened'
            WHEN is_open THEN if(closed IS NULL, 'ongoing', 'reopened')
            WHEN closed IS NULL THEN 'closed'
        END AS state,
        coalesce(state IN ('opened', 'reopened'), false) AS starts_again
    FROM (
        SELECT * EXCLUDE (state, endings, by_device, by_target, by_rules),
            struct_pack(endings, by_device, by_target, by_rules) AS before
        FROM earlier_problems
        UNION ALL BY NAME
        SELECT problem_id, cause, $run_date AS opened FROM new_problems
    )
    LEFT JOIN held USING (problem_id)
    LEFT JOIN ended USING (problem_id)
    LEFT JOIN (SELECT DISTINCT problem_id, true AS has_gained FROM placed WHERE is_gain) USING (problem_id)
)

SELECT
    problem_id,
    state,
    cause,
    opened,
    if(is_open, NULL, coalesce(stated.closed, $run_date)) AS closed,
    if(has_gained, $run_date, last_gain) AS last_gain,
    coalesce(reopenings + starts_again::INT, 0) AS reopenings,
    if(starts_again, 0, before.endings + coalesce(endings, 0)) AS endings,
    if(starts_again, 0, before.by_device + coalesce(by_device, 0)) AS by_device,
    if(starts_again, 0, before.by_target + coalesce(by_target, 0)) AS by_target,
    if(starts_again, 0, before.by_rules + coalesce(by_rules, 0)) AS by_rules
FROM stated
WHERE is_held OR state IS NOT NULL OR $run_date - stated.closed < 7
