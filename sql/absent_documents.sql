-- One row is a date and a document that is silent, or that the previous run had and this one lacks.
WITH rejected AS (
    SELECT run_date, doc_id, min(reason) AS reject_reason
    FROM rejects
    GROUP BY run_date, doc_id
)

-- An anti join would keep a filter on the date from reaching the files.
SELECT run_date, doc_id, previous_run_date, expected.labels, reject_reason, false AS silent
FROM _history.previous_documents AS expected
LEFT JOIN documents USING (run_date, doc_id)
LEFT JOIN rejected USING (run_date, doc_id)
WHERE documents.conforms IS NULL

UNION ALL

SELECT run_date, doc_id, previous_run_date, labels, NULL, true
FROM documents
JOIN previous_runs USING (run_date)
WHERE presence = 'silent'
