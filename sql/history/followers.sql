-- One row is a live rollout and a device that has followed it.
WITH repaired AS MATERIALIZED (
    SELECT DISTINCT previous_problem_id AS problem_id, doc_id
    FROM drift
    WHERE ending = 'device'
        AND previous_problem_id IN (SELECT problem_id FROM problems WHERE cause = 'target')
),

tonight AS (
    FROM followed_at_once ANTI JOIN repaired USING (problem_id, doc_id)
    UNION ALL
    FROM repaired
),

arrived AS (
    FROM tonight ANTI JOIN earlier_followers USING (problem_id, doc_id)
    UNION ALL
    FROM earlier_followers
),

behind AS (
    SELECT problem_id, doc_id FROM drift WHERE deviates
    UNION ALL
    SELECT previous_problem_id, doc_id FROM drift WHERE ending <> 'device'
)

FROM arrived
SEMI JOIN (FROM problems WHERE cause = 'target' AND coalesce($run_date - closed < 7, true)) USING (problem_id)
ANTI JOIN behind USING (problem_id, doc_id)
