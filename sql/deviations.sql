-- One row is a leaf that counts against a device that was judged, with that device's labels.
SELECT
    leaves.* EXCLUDE (deviates, expected, severity, waiver, waiver_place, target_source),
    abs(delta) / nullif(allowed, 0) AS allowance_used,
    labels,
    expected,
    coalesce(leaves.severity, 'major') AS severity,
    coalesce(presence, 'compared') AS presence,
    target_source
FROM leaves
JOIN documents USING (run_date, doc_id)
WHERE deviates AND coalesce(presence, 'compared') = 'compared'
