-- One row is a deviation that has left a live problem, by which the problem knows it if it is back.
-- It goes when the problem gains a device 7 days later, or noise would keep all that it ever had.
WITH together AS (
    FROM earlier_former
    ANTI JOIN (SELECT placed.problem_id, doc_id, path FROM changes JOIN placed USING (number))
        USING (problem_id, doc_id, path)

    UNION ALL BY NAME

    SELECT
        previous_problem_id AS problem_id, doc_id, path, previous_status AS status,
        previous_target_value AS target_value, previous_observed_value AS observed_value,
        previous_size AS size, $run_date AS left_on
    FROM drift
    WHERE ending IS NOT NULL AND change IS NOT NULL
)

SELECT together.*
FROM together
JOIN problems USING (problem_id)
WHERE coalesce($run_date - closed < 7, true) AND last_gain - left_on < 7
