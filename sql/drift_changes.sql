-- One row is a leaf that deviates or did in the previous run: new, persisting, fixed or unknown.
WITH sightings AS (
    SELECT run_date, doc_id, path, status, NULL AS previous_status
    FROM leaves
    WHERE deviates
    UNION ALL
    SELECT previous_runs.run_date, doc_id, path, NULL, status
    FROM leaves
    JOIN previous_runs ON leaves.run_date = previous_runs.previous_run_date
    WHERE deviates
),

-- Grouped rather than joined, so that a filter on the date reaches the files.
both_runs AS (
    SELECT run_date, doc_id, path, max(status) AS status, max(previous_status) AS previous_status
    FROM sightings
    GROUP BY run_date, doc_id, path
)

SELECT
    run_date,
    doc_id,
    path,
    CASE
        WHEN previous_status IS NULL THEN 'new'
        WHEN status IS NOT NULL THEN 'persisting'
        WHEN documents.conforms IS NULL OR documents.presence = 'silent' THEN 'unknown'
        ELSE 'fixed'
    END AS change,
    status,
    previous_status,
    previous_run_date,
    rules_changed
FROM both_runs
JOIN previous_runs USING (run_date)
LEFT JOIN documents USING (run_date, doc_id)
