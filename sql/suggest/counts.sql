-- One row is a path of this date or the date before, with counts of its rows on the compared devices.
-- A path in an array on whose value the peers do not agree is undecided, and may have no rows.
WITH uncompared AS (
    SELECT
        path,
        count(*) AS rows,
        count(*) FILTER (status = 'in_tolerance') AS passing,
        count(*) FILTER (status = 'unexpected_in_observed') AS unexpected,
        count(*) FILTER (deviates) AS deviations
    FROM leaves SEMI JOIN (FROM documents WHERE presence <> 'compared') USING (doc_id)
    GROUP BY path
),

undecided AS (
    SELECT DISTINCT path, true AS is_undecided
    FROM peer_paths
    WHERE agreed IN ('present', 'nothing') AND regexp_matches(path, '/[0-9]+(/|$)')
)

SELECT
    path,
    in_tolerance + out_of_tolerance + type_mismatch + missing_in_observed + unexpected_in_observed
        - coalesce(uncompared.rows, 0) AS rows,
    in_tolerance - coalesce(uncompared.passing, 0) AS passing,
    unexpected_in_observed - coalesce(uncompared.unexpected, 0) AS unexpected,
    paths.deviations - coalesce(uncompared.deviations, 0) AS deviations,
    is_undecided IS NOT NULL AS is_undecided
FROM paths
LEFT JOIN uncompared USING (path)
FULL JOIN (SELECT DISTINCT path FROM earlier) USING (path)
FULL JOIN undecided USING (path)
