-- One row is a file that the history needs, for a DuckDB that does not have our Python.
-- It picks them as `history/states.py` does. `file` is NULL where the history is behind the dates.
WITH stored AS (
    SELECT
        file,
        string_split(parse_filename(file), '.') AS part,
        part[1] AS kind,
        part[2]::DATE AS run_date,
        part[3] AS parent,
        ('0x' || part[4])::BIGINT AS key,
        part[5] AS name
    FROM $files
),

pruned AS (
    SELECT kind, run_date, parent, key
    FROM stored
    WHERE kind = 'pruned' AND name = 'notes'
    ORDER BY run_date DESC, parent DESC
    LIMIT 1
),

dates AS (
    SELECT
        regexp_extract(filename, '.*run_date=([0-9-]{10})', 1)::DATE AS day,
        day AS run_date,
        ('0x' || left(md5('$version ' || day || ' ' || md5(content)), 15))::BIGINT AS own_key,
        day > ALL (SELECT run_date FROM pruned)
            AND day NOT IN (SELECT run_date FROM manifests WHERE numbered_ids) AS follows,
        coalesce((SELECT key FROM pruned), 0) AS first_key
    FROM read_blob($manifests)
),

steps AS (
    SELECT
        'step' AS kind,
        run_date,
        if(follows, xor(first_key, bit_xor(own_key) OVER so_far), own_key) AS key,
        run_date = max(run_date) OVER () AS is_latest,
        follows AND arg_max(follows, run_date) OVER () AND run_date = max(run_date) OVER by_month AS is_monthly
    FROM dates
    WINDOW
        so_far AS (PARTITION BY follows ORDER BY run_date),
        by_month AS (PARTITION BY follows, date_trunc('month', run_date))
)

SELECT wanted.*, names.name, min(file) AS file, $message AS message
FROM (FROM steps UNION ALL BY NAME FROM pruned) AS wanted
CROSS JOIN unnest($tables) AS names(name)
LEFT JOIN stored
    ON (stored.kind, stored.run_date, stored.key) = (wanted.kind, wanted.run_date, wanted.key)
    AND stored.name = names.name
    AND stored.parent = coalesce(wanted.parent, stored.parent)
GROUP BY ALL
