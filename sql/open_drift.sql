-- One row is a deviation that a device of the latest run had when last seen, and since when.
WITH devices AS (
    SELECT run_date, doc_id, if(seen, run_date, last_seen) AS last_seen
    FROM sightings
    WHERE run_date = (SELECT max(run_date) FROM previous_runs)
),

latest AS (
    SELECT devices.run_date, deviations.* EXCLUDE (run_date), last_seen
    FROM deviations
    JOIN devices ON deviations.run_date = last_seen AND deviations.doc_id = devices.doc_id
),

-- A run that does not see the device says nothing about it, so it does not end a drift.
seen AS (
    SELECT
        run_date,
        doc_id,
        row_number() OVER (PARTITION BY doc_id ORDER BY run_date DESC) AS age,
        count(*) OVER (PARTITION BY doc_id) AS sightings
    FROM documents
    SEMI JOIN latest USING (doc_id)
    WHERE presence IS DISTINCT FROM 'silent'
),

deviated AS (
    SELECT
        *,
        row_number() OVER (PARTITION BY doc_id, path ORDER BY run_date DESC) AS own_age
    FROM (
        SELECT run_date, doc_id, path
        FROM leaves
        SEMI JOIN latest USING (doc_id, path)
        WHERE deviates
    )
    JOIN seen USING (run_date, doc_id)
),

-- Counting back, the two ages stay equal for as long as every sighting had the deviation.
streaks AS (
    SELECT
        doc_id,
        path,
        min(run_date) AS since,
        count(*) AS runs,
        bool_or(age = sightings) AS may_be_older
    FROM deviated
    WHERE age = own_age
    GROUP BY doc_id, path
)

SELECT
    latest.* EXCLUDE (expected, severity, last_seen),
    since,
    runs,
    expected,
    severity,
    last_seen,
    may_be_older
FROM latest
JOIN streaks USING (doc_id, path)
