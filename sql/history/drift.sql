-- One row is one of `changes` with its problem, and how it ended in the one that it was in before.
SELECT
    changes.* EXCLUDE (number, has_target_moved, problem_id),
    coalesce(placed.problem_id, changes.problem_id) AS problem_id,
    CASE
        WHEN previous_problem_id IS NULL THEN NULL
        WHEN placed.problem_id <> previous_problem_id THEN if(has_target_moved, 'target', 'unknown')
        WHEN deviates AND change IS NOT NULL THEN NULL
        WHEN change = 'excused' THEN 'rules'
        ELSE coalesce(cause, 'unknown')
    END AS ending
FROM changes
LEFT JOIN placed USING (number)
