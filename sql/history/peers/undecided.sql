-- One row is a deviation that has no row tonight only because its peers no longer agree. If they
-- ask only that a path is there, as they did when the device lacked it, then no row is a repair.
SELECT doc_id, path, was_gone
FROM (FROM earlier_drift WHERE deviates AND expected IS NULL) AS earlier
ANTI JOIN leaves USING (doc_id, path)
JOIN devices USING (doc_id)
JOIN agreements USING (doc_id, path)
WHERE agreed = 'nothing' OR (agreed = 'present' AND NOT lacks_what_most_have(earlier))
