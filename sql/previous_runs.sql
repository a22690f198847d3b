-- One row is a date, with the date of the run before it and whether their rules differ.
WITH in_order AS (
    SELECT run_date, rules_hash FROM _history.pruned_totals
    UNION ALL
    SELECT run_date, rules_hash
    FROM manifests
    WHERE run_date > ALL (SELECT run_date FROM _history.pruned_totals) AND numbered_ids IS NOT TRUE
),

neighbours AS (
    SELECT
        run_date,
        lag(run_date) OVER (ORDER BY run_date) AS previous_run_date,
        rules_hash <> lag(rules_hash) OVER (ORDER BY run_date) AS differ
    FROM in_order
)

SELECT run_date, previous_run_date, previous_run_date IS NOT NULL AND differ AS rules_changed
FROM manifests
LEFT JOIN neighbours USING (run_date)
