-- One row is a date and a document of the run before it, which may be the last pruned one.
SELECT previous_runs.run_date, doc_id, previous_run_date, labels
FROM documents
JOIN previous_runs ON documents.run_date = previous_run_date
WHERE previous_run_date NOT IN (SELECT run_date FROM _history.pruned_notes)

UNION ALL

SELECT previous_runs.run_date, doc_id, previous_run_date, coalesce(silent_labels, labels)
FROM _history.pruned_devices AS pruned
JOIN previous_runs ON pruned.run_date = previous_run_date
WHERE seen OR presence = 'silent'
