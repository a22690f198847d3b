-- One row is a deviation that a live problem holds, or held until it `left_on` some date.
SELECT *
FROM (
    SELECT problem_id, doc_id, path, status, target_value, observed_value, size, NULL::DATE AS left_on
    FROM earlier_drift
    WHERE deviates
    UNION ALL BY NAME
    FROM earlier_former
)
JOIN live_problems USING (problem_id)
