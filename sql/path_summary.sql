-- One row is a date and a path: how many documents have it, how many fail, and by how much.
WITH ranked AS (
    SELECT
        run_date,
        path,
        delta,
        row_number() OVER (PARTITION BY run_date, path ORDER BY abs(delta), delta) AS place,
        count(*) OVER (PARTITION BY run_date, path) AS places
    FROM leaves
    WHERE deviates AND delta IS NOT NULL
),

-- A median keeps all its rows in memory, and a window can spill. So it gets only the middle ones.
deltas AS (
    SELECT
        run_date,
        path,
        median(abs(delta)) FILTER (2 * place BETWEEN places AND places + 2) AS typical_delta,
        arg_max(delta, place) AS worst_delta
    FROM ranked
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
