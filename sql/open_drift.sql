-- One row is a deviation that a device of the latest run had when last seen, and since when.
SELECT
    run_date,
    doc_id,
    path,
    status,
    target_type,
    observed_type,
    target_value,
    observed_value,
    delta,
    allowed,
    unit,
    rule,
    expected,
    severity,
    abs(delta) / nullif(allowed, 0) AS allowance_used,
    seen_labels AS labels,
    since,
    runs,
    coalesce(last_deviated, last_seen) AS last_seen,
    may_be_older,
    problem_id,
    opened_by AS cause,
    target_source,
    peers,
    agreeing,
    last_agreed
FROM _history.latest_drift
JOIN _history.latest_devices USING (run_date, doc_id)
WHERE deviates AND presence <> 'gone'
