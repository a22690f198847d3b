-- One row is a group and a path that it agreed on until this date. A path that no device had has no
-- row, and was absent, unless other rules kept it out.
SELECT tonight.labels, path
FROM (FROM ($tonight) WHERE agreed IN ('present', 'nothing')) AS tonight
SEMI JOIN ($earlier) USING (peer_group)
LEFT JOIN ($earlier) AS earlier USING (peer_group, path)
WHERE coalesce(earlier.agreed IN ('value', 'absent'), $has_same_rules)
