-- One row is an unbroken deviation of one leaf: when it opened and closed, and in how many runs.
WITH seen AS (
    SELECT
        run_date,
        doc_id,
        row_number() OVER by_device AS sighting,
        lead(run_date) OVER by_device AS next_seen
    FROM documents
    WHERE presence IS DISTINCT FROM 'silent'
    WINDOW by_device AS (PARTITION BY doc_id ORDER BY run_date)
),

-- A leaf that deviates at its device's sightings 2, 3 and 7 has them as its own 1st, 2nd and 3rd.
-- The differences, 1, 1 and 4, are equal within an episode.
numbered AS (
    SELECT
        run_date,
        doc_id,
        path,
        next_seen,
        sighting - row_number() OVER (PARTITION BY doc_id, path ORDER BY run_date) AS episode
    FROM leaves
    JOIN seen USING (run_date, doc_id)
    WHERE deviates
)

SELECT
    doc_id,
    path,
    min(run_date) AS opened,
    nullif(max(coalesce(next_seen, 'infinity')), 'infinity') AS closed,
    count(*) AS runs,
    episode = 0 AS may_be_older
FROM numbered
GROUP BY doc_id, path, episode
