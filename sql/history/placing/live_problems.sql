-- One row is a problem that was open on the date before, or closed within the last 7 days.
SELECT
    problem_id,
    opened,
    closed IS NULL AS is_open,
    cause IS NOT DISTINCT FROM 'target' AS is_rollout,
    $run_date - last_gain <= 7 AS is_spreading
FROM earlier_problems
WHERE closed IS NULL OR $run_date - closed <= 7
