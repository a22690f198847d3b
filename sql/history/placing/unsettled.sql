-- One row is a deviation that is new, or so changed that it may belong elsewhere. Its `home` is the
-- problem that it is in or comes back to, and it `stays` there unless it stands out.
WITH changed AS MATERIALIZED (
    SELECT
        number, doc_id, path, status, target_type, target_value, observed_value, size,
        problem_id, previous_status,
        change = 'persisting' AND observed_value IS DISTINCT FROM previous_observed_value
            AND observed_value IS DISTINCT FROM '***' AS has_changed,
        -- A majority that moves was not meant by anyone, so it starts no rollout.
        CASE
            WHEN has_changed THEN 'device'
            WHEN $has_peers AND changes.cause = 'target' THEN 'peers'
            ELSE changes.cause
        END AS cause,
        coalesce(changes.cause = 'target' OR (has_target_moved AND is_rollout), false)
            AND NOT $has_peers AS is_move
    FROM changes
    LEFT JOIN (SELECT problem_id, is_rollout FROM live_problems) USING (problem_id)
    WHERE deviates AND change IS NOT NULL
        AND (problem_id IS NULL OR if(
            is_rollout,
            has_target_moved OR (has_changed AND size IS NULL),
            size > 3 * previous_size OR status <> previous_status
        ))
),

-- A fault never comes back to a rollout, nor a moved target to a fault.
last_homes AS (
    SELECT
        doc_id,
        path,
        is_rollout AS is_move,
        unnest(arg_max(
            {last_home: problem_id, last_status: status, last_value: observed_value, left_on: left_on},
            left_on
        ))
    FROM (FROM members WHERE left_on IS NOT NULL)
    SEMI JOIN changed USING (doc_id, path)
    GROUP BY doc_id, path, is_rollout
),

housed AS MATERIALIZED (
    SELECT *, coalesce(problem_id, last_home) AS home
    FROM changed
    LEFT JOIN last_homes USING (doc_id, path, is_move)
),

ranges AS (
    SELECT problem_id AS home, path, min(size) AS mildest, max(size) AS worst, count(*) AS devices
    FROM members
    SEMI JOIN (SELECT home AS problem_id, path FROM housed WHERE NOT is_move) USING (problem_id, path)
    GROUP BY ALL
),

-- A device lags behind a rollout only while it has a value that some device had before it.
old_values AS (
    SELECT DISTINCT problem_id AS home, path, observed_value, true AS is_old_value
    FROM (FROM members WHERE is_rollout)
    SEMI JOIN (FROM housed WHERE has_changed) USING (problem_id, path, observed_value)
),

-- Beside an open problem, another status stands out, and so does a reading of over three times the
-- worst there, unless all its devices have changed so. Another value does if ten come back with
-- it, or it comes after over 7 days.
judged AS (
    SELECT
        *,
        coalesce(size > 3 * worst, false) OR status <> coalesce(previous_status, last_status) AS is_far,
        is_open AND CASE
            WHEN is_rollout THEN is_old_value IS NULL
            WHEN is_far THEN count(*) FILTER (is_far) OVER (PARTITION BY home, path) < devices
            WHEN size IS NULL AND observed_value IS DISTINCT FROM last_value
                THEN $run_date - left_on > 7 OR count(*) OVER (PARTITION BY path, observed_value) >= 10
        END AS stands_out
    FROM (FROM housed WHERE home IS NOT NULL)
    LEFT JOIN (SELECT problem_id AS home, opened, is_open, is_rollout FROM live_problems) USING (home)
    LEFT JOIN ranges USING (home, path)
    LEFT JOIN old_values USING (home, path, observed_value)
    UNION ALL BY NAME
    FROM housed WHERE home IS NULL
)

SELECT
    number,
    -- One that comes back quite changed goes home only if nothing is more like it.
    CASE
        WHEN is_move OR stands_out OR judged.home IS NULL THEN false
        WHEN is_far THEN coalesce(is_open, true)
        ELSE coalesce(judged.size >= mildest / 3, true)
    END AS stays,
    -- Ties are settled by lot, the same one whatever the order of the rows or the release of DuckDB.
    if(stays, NULL, md5_number_upper(path || chr(0) || doc_id)) AS lot,
    doc_id,
    is_move,
    topic_of(is_move, path, status) AS topic,
    value_of(is_move, target_value, observed_value, size) AS value,
    if(is_move, NULL, judged.size) AS size,
    if(is_move, target_type = 'number', judged.size IS NOT NULL) AS is_number,
    if(is_move, 'target', judged.cause) AS cause,
    if(is_move, opened, NULL) AS moved_from,
    if(is_move OR stands_out, NULL, judged.home) AS home
FROM judged
