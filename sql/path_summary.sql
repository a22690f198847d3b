-- One row is a date and a path: how many judged devices have it, how many fail, and by how much.
WITH not_judged AS (
    SELECT run_date, doc_id FROM documents WHERE presence <> 'compared'
),

-- `paths` counts the rows of every device, so the rows of devices not judged are subtracted.
counts AS (
    SELECT run_date, path, sum(COLUMNS(* EXCLUDE (run_date, path)))::BIGINT
    FROM (
        SELECT
            run_date, path, in_tolerance, out_of_tolerance, missing_in_observed,
            unexpected_in_observed, type_mismatch, deviations
        FROM paths
        UNION ALL
        SELECT
            run_date,
            path,
            -(status = 'in_tolerance')::INT,
            -(status = 'out_of_tolerance')::INT,
            -(status = 'missing_in_observed')::INT,
            -(status = 'unexpected_in_observed')::INT,
            -(status = 'type_mismatch')::INT,
            -deviates::INT
        FROM leaves
        JOIN not_judged USING (run_date, doc_id)
    )
    GROUP BY run_date, path
),

ranked AS (
    SELECT
        run_date,
        path,
        delta,
        row_number() OVER (PARTITION BY run_date, path ORDER BY abs(delta), delta) AS delta_rank,
        count(*) OVER (PARTITION BY run_date, path) AS row_count
    FROM deviations
    WHERE delta IS NOT NULL
),

-- A median keeps all its rows in memory, while a window can spill. So only the middle rows go in.
deltas AS (
    SELECT
        run_date,
        path,
        median(abs(delta)) FILTER (2 * delta_rank BETWEEN row_count AND row_count + 2) AS typical_delta,
        arg_max(delta, delta_rank) AS worst_delta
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
FROM counts
LEFT JOIN deltas USING (run_date, path)
WHERE documents > 0
