-- One row is a leaf that deviates, or did when its device was last seen, and what became of it.
SELECT
    run_date,
    doc_id,
    path,
    change,
    if(is_judged AND deviates, status, NULL) AS status,
    previous_status,
    previous_run_date,
    rules_changed,
    if(is_judged, target_value, NULL) AS target_value,
    if(is_judged, observed_value, NULL) AS observed_value,
    labels,
    if(deviates, severity, previous_severity) AS severity,
    cause,
    seen_before AS last_seen,
    previous_target_value,
    previous_observed_value,
    problem_id,
    if(is_judged, target_source, NULL) AS target_source
FROM (
    SELECT *, presence = 'compared' AND (deviates AND change = 'unknown') IS NOT TRUE AS is_judged
    FROM _history.all_drift
    JOIN _history.all_devices USING (run_date, doc_id)
)
JOIN previous_runs USING (run_date)
WHERE change IS NOT NULL
