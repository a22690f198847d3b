-- One row is a leaf that counts against a device that was judged, with that device's labels.
SELECT
    leaves.* EXCLUDE (deviates, waiver, waiver_place),
    abs(delta) / nullif(allowed, 0) AS allowance_used,
    labels,
    presence
FROM _today.leaves
JOIN _today.documents USING (run_date, doc_id)
WHERE deviates AND presence = 'compared'
