-- One row is a date and a path: how many documents have it, how many fail, and by how much.
WITH deltas AS (
    SELECT
        run_date,
        path,
        median(abs(delta)) AS typical_delta,
        arg_max(delta, (abs(delta), delta)) AS worst_delta
    FROM leaves
    WHERE deviates AND delta IS NOT NULL
    GROUP BY run_date, path
)

SELECT
    run_date,
    path,
    in_tolerance + out_of_tolerance + missing_in_observed + unexpected_in_observed + type_mismatch
        AS documents,
    in_tolerance,
    out_of_tolerance,
    missing_in_observed,
    unexpected_in_observed,
    type_mismatch,
    deviations,
    deviations / documents AS failure_rate,
    typical_delta,
    worst_delta
FROM paths
LEFT JOIN deltas USING (run_date, path)
