-- One row is a date, a problem, and a device that it is open on or that left it then.
SELECT
    run_date,
    problem_id,
    doc_id,
    bool_or(is_open) AS is_open,
    bool_or(was_open) AS was_open,
    bool_and(ending = 'device') AS is_repaired,
    max(severity_rank) FILTER (is_open) AS severity_rank
FROM _history.problem_deviations
GROUP BY run_date, problem_id, doc_id
