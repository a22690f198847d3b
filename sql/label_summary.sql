-- One row is a date, a label and one of its values: how many of those documents conform.
WITH labelled AS (
    SELECT
        run_date,
        conforms,
        unnest(map_keys(coalesce(silent_labels, labels))) AS label,
        unnest(map_values(coalesce(silent_labels, labels))) AS value
    FROM _history.all_devices
    WHERE seen OR presence = 'silent'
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
