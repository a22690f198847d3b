-- One row is a date and a document that is silent, or that the previous run had and this one lacks.
-- The previous run may be the last pruned one.
WITH previous_documents AS (
    SELECT previous_runs.run_date, doc_id, previous_run_date, labels
    FROM documents
    JOIN previous_runs ON documents.run_date = previous_run_date
    WHERE previous_run_date NOT IN (SELECT run_date FROM _history.pruned_totals)
    UNION ALL
    SELECT previous_runs.run_date, doc_id, previous_run_date, coalesce(silent_labels, labels)
    FROM _history.pruned_devices AS pruned
    JOIN previous_runs ON pruned.run_date = previous_run_date
    WHERE seen OR presence = 'silent'
),

rejected AS (
    SELECT run_date, doc_id, min(reason) AS reject_reason
    FROM rejects
    GROUP BY run_date, doc_id
)

-- An anti join would keep a filter on the date from reaching the files.
SELECT run_date, doc_id, previous_run_date, expected.labels, reject_reason, false AS silent
FROM previous_documents AS expected
LEFT JOIN documents USING (run_date, doc_id)
LEFT JOIN rejected USING (run_date, doc_id)
WHERE documents.conforms IS NULL

UNION ALL

SELECT run_date, doc_id, previous_run_date, labels, NULL, true
FROM documents
JOIN previous_runs USING (run_date)
WHERE presence = 'silent'
