-- One row is an open rollout, with the path at which most devices have yet to follow, if they all
-- have one target there.
SELECT path, target_value, max(problem_id) AS problem_id
FROM (
    SELECT problem_id, path, min(target_value) AS target_value, max(target_value) AS greatest_value
    FROM drift
    SEMI JOIN (FROM problems WHERE cause = 'target') USING (problem_id)
    WHERE deviates AND change IS NOT NULL
    GROUP BY problem_id, path
    QUALIFY row_number() OVER (PARTITION BY problem_id ORDER BY count(*) DESC, path) = 1
)
WHERE target_value = greatest_value
GROUP BY path, target_value
