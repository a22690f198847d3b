-- One row is a state that the history needs, for a DuckDB that finds the files by a glob.
-- A date's state names its run and the previous date's state. `folder` is NULL if it is not stored.
WITH RECURSIVE stored AS MATERIALIZED (
    SELECT
        parse_filename(parse_dirpath(filename)) AS folder,
        split_part(folder, '.', 1) AS kind,
        try_cast(split_part(folder, '.', 2) AS DATE) AS run_date,
        split_part(folder, '.', 3) AS key,
        origin.run_id AS run_id,
        origin.follows AS follows
    FROM read_json(
        $markers, filename = true, hive_partitioning = false,
        columns = {version: 'BIGINT', origin: 'STRUCT(run_id VARCHAR, follows VARCHAR)'}
    )
    WHERE kind = 'pruned' OR version = $version
),

pruned AS MATERIALIZED (
    FROM stored WHERE kind = 'pruned' ORDER BY run_date DESC, key DESC, folder LIMIT 1
),

dates AS MATERIALIZED (
    SELECT
        run_date,
        run_id,
        is_chained,
        if(is_chained, coalesce(lag(run_date) OVER chained, (SELECT run_date FROM pruned)), NULL) AS previous_date,
        run_date = max(run_date) OVER () AS is_latest,
        is_chained AND arg_max(is_chained, run_date) OVER () AND run_date = max(run_date) OVER by_month AS is_monthly
    FROM (
        SELECT *, run_date > ALL (SELECT run_date FROM pruned) AND numbered_ids IS NOT TRUE AS is_chained
        FROM manifests
    )
    WINDOW
        chained AS (PARTITION BY is_chained ORDER BY run_date),
        by_month AS (PARTITION BY is_chained, date_trunc('month', run_date))
),

steps AS MATERIALIZED (
    FROM stored JOIN dates USING (run_date, run_id) WHERE kind = 'step'
),

chain AS (
    (
        SELECT kind, run_date, key, folder FROM pruned
        UNION ALL
        SELECT kind, run_date, key, folder FROM steps WHERE previous_date IS NULL AND follows IS NULL
    )
    UNION
    SELECT steps.kind, steps.run_date, steps.key, steps.folder
    FROM steps
    JOIN chain ON steps.follows = chain.key AND steps.previous_date = chain.run_date
)

SELECT run_date, min(folder) AS folder, true AS is_all, is_latest, is_monthly, false AS is_pruned
FROM dates
LEFT JOIN (FROM chain WHERE kind = 'step') USING (run_date)
GROUP BY ALL

UNION ALL

SELECT run_date, folder, false, false, false, true FROM pruned
