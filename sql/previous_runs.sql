-- One row is a date, with the date of the run before it and whether their rules differ.
SELECT
    run_date,
    lag(run_date) OVER by_date AS previous_run_date,
    previous_run_date IS NOT NULL AND rules_hash <> lag(rules_hash) OVER by_date AS rules_changed
FROM runs
WINDOW by_date AS (ORDER BY run_date)
