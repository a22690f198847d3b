-- One row is a deviation of the latest run, with the date since which it has lasted.
WITH latest AS (
    SELECT *
    FROM deviations
    SEMI JOIN (SELECT max(run_date) AS run_date FROM runs) USING (run_date)
),

-- A run that lacks the document says nothing about it, so it does not end a drift.
reports AS (
    SELECT run_date, doc_id, row_number() OVER (PARTITION BY doc_id ORDER BY run_date DESC) AS age
    FROM documents
    SEMI JOIN latest USING (doc_id)
),

sightings AS (
    SELECT
        run_date,
        doc_id,
        path,
        row_number() OVER (PARTITION BY doc_id, path ORDER BY run_date DESC) AS age
    FROM leaves
    SEMI JOIN latest USING (doc_id, path)
    WHERE deviates
),

-- Counting back, the two ages stay equal for as long as every report had the deviation.
streaks AS (
    SELECT doc_id, path, min(run_date) AS since, count(*) AS runs
    FROM sightings
    JOIN reports USING (run_date, doc_id, age)
    GROUP BY doc_id, path
)

SELECT latest.* EXCLUDE (expected, severity), since, runs, expected, severity
FROM latest
JOIN streaks USING (doc_id, path)
