-- One row is a date and a device that was seen or missed, with the last date before that saw it.
WITH seen AS (
    SELECT
        run_date,
        doc_id,
        lag(run_date) OVER by_device AS last_seen,
        lead(run_date) OVER by_device AS next_seen
    FROM documents
    WHERE presence IS DISTINCT FROM 'silent'
    WINDOW by_device AS (PARTITION BY doc_id ORDER BY run_date)
),

between_sightings AS (
    SELECT later.run_date, doc_id, seen.run_date AS last_seen
    FROM seen
    JOIN previous_runs AS later
        ON later.run_date > seen.run_date AND later.run_date < coalesce(next_seen, 'infinity')
    WHERE next_seen IS DISTINCT FROM seen.run_date + 1
),

named_but_not_seen AS (
    SELECT run_date, doc_id, presence, labels
    FROM documents
    WHERE presence = 'silent'
    UNION ALL
    SELECT DISTINCT run_date, doc_id, 'rejected', NULL
    FROM rejects
    ANTI JOIN documents USING (run_date, doc_id)
    WHERE doc_id IS NOT NULL
),

missed AS (
    SELECT run_date, doc_id, coalesce(presence, 'absent') AS presence, last_seen, labels
    FROM between_sightings
    FULL JOIN named_but_not_seen USING (run_date, doc_id)
    WHERE presence IS NOT NULL OR run_date - last_seen <= 30
)

SELECT run_date, doc_id, true AS seen, coalesce(presence, 'compared') AS presence, last_seen, labels
FROM seen
JOIN documents USING (run_date, doc_id)

UNION ALL

-- A silent document has only its target's labels, so the device keeps those that it last had.
SELECT
    missed.run_date,
    missed.doc_id,
    false,
    missed.presence,
    last_seen,
    map_concat(coalesce(earlier.labels, MAP {}), coalesce(missed.labels, MAP {}))
FROM missed
LEFT JOIN documents AS earlier ON earlier.run_date = last_seen AND earlier.doc_id = missed.doc_id
