-- One row is a date and a problem that is open on it or closed on it: what one ticket is for.
SELECT
    run_date,
    problem_id,
    state,
    opened,
    reopenings,
    devices,
    joined,
    recovered,
    paths,
    severity,
    urgency,
    if(cause = 'peers', 'target', cause) AS cause,
    ended_by,
    label,
    label_values,
    array_to_string(title_parts, '') AS title,
    missed,
    followed,
    {critical: critical, major: major, minor: minor} AS severities
FROM _history.all_problems
WHERE urgency IS NOT NULL
