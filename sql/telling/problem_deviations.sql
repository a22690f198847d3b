-- One row is a date, a problem, and a deviation that is open in it or that left it on that date.
SELECT
    run_date, problem_id, doc_id, path, status, size,
    _history.severity_rank(severity) AS severity_rank,
    true AS is_open,
    previous_problem_id IS NOT DISTINCT FROM problem_id AS was_open,
    target_type, target_value, observed_type, observed_value, delta, allowed, unit, expected,
    target_source, peers, agreeing, last_agreed,
    if(may_be_older, since, NULL) AS first_sighting
FROM _history.all_drift
WHERE deviates AND change IS NOT NULL

UNION ALL BY NAME

SELECT
    run_date, previous_problem_id AS problem_id, doc_id, path, ending, accepted,
    _history.severity_rank(previous_severity) AS severity_rank,
    false AS is_open,
    true AS was_open,
    previous_target_value AS target_value,
    if(may_be_older, since, NULL) AS first_sighting
FROM _history.all_drift
WHERE ending IS NOT NULL
