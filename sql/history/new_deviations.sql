-- One row is a deviation that the state has no row for, of a device that was seen before.
SELECT doc_id, path, seen_before
FROM leaves
JOIN devices USING (doc_id)
ANTI JOIN earlier_drift USING (doc_id, path)
WHERE deviates AND presence = 'compared' AND seen_before IS NOT NULL
