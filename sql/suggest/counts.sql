-- One row is a path of this date or the one before, with its rows on the devices that were compared.
WITH others AS (
    SELECT
        path,
        count(*) AS rows,
        count(*) FILTER (status = 'in_tolerance') AS passing,
        count(*) FILTER (status = 'unexpected_in_observed') AS unexpected,
        count(*) FILTER (deviates) AS deviations
    FROM leaves SEMI JOIN (FROM documents WHERE presence <> 'compared') USING (doc_id)
    GROUP BY path
)

SELECT
    path,
    in_tolerance + out_of_tolerance + type_mismatch + missing_in_observed + unexpected_in_observed
        - coalesce(others.rows, 0) AS rows,
    in_tolerance - coalesce(others.passing, 0) AS passing,
    unexpected_in_observed - coalesce(others.unexpected, 0) AS unexpected,
    paths.deviations - coalesce(others.deviations, 0) AS deviations
FROM paths LEFT JOIN others USING (path) FULL JOIN (SELECT DISTINCT path FROM earlier) USING (path)
