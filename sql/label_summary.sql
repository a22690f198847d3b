-- One row is a date, a label and one of its values: how many of those documents conform.
WITH labelled AS (
    SELECT
        run_date,
        conforms AND coalesce(presence, 'compared') = 'compared' AS conforms,
        unnest(map_keys(labels)) AS label,
        unnest(map_values(labels)) AS value
    FROM documents
)

SELECT
    run_date,
    label,
    value,
    count(*) AS documents,
    count(*) FILTER (conforms) AS conforming,
    count(*) FILTER (conforms) / count(*) AS conforming_share
FROM labelled
GROUP BY run_date, label, value
