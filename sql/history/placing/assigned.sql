-- One row is a deviation that had to be placed: its `bundle`, and the earlier problem that it joins.
WITH bundled AS NOT MATERIALIZED (
    SELECT *, widest < 10 AND NOT is_known_noise AS is_small, widest = 1 OR NOT is_mild AS counts
    FROM grouped
    JOIN bundles USING (kind)
),

-- A device's deviations in small bundles all go to the largest of those, or one replaced disk would
-- be split by what it shares with other disks.
by_device AS MATERIALIZED (
    SELECT doc_id, is_move, count(*) AS small_ones,
        arg_max(bundle, (NOT is_mild, deviations, bundle)) AS largest
    FROM bundled
    WHERE is_small AND counts
    GROUP BY doc_id, is_move
),

-- Mild readings may be noise. They go along only if each of their devices has two more that count.
left_alone AS (
    SELECT DISTINCT bundle, true AS is_left_alone
    FROM (FROM bundled WHERE is_small AND is_mild)
    LEFT JOIN by_device USING (doc_id, is_move)
    WHERE coalesce(small_ones, 0) - counts::INT < 2
),

merged AS MATERIALIZED (
    SELECT number, lot, cause, home, like_id,
        if(is_small AND is_left_alone IS NULL, largest, bundle) AS bundle
    FROM bundled
    LEFT JOIN by_device USING (doc_id, is_move)
    LEFT JOIN left_alone USING (bundle)
),

-- A bundle joins earlier problems if over half of it is like them. The rest goes with the most.
votes AS (
    SELECT bundle, arg_min(like_id, (-deviations, like_id)) FILTER (like_id IS NOT NULL) AS commonest
    FROM (SELECT bundle, like_id, count(*) AS deviations FROM merged GROUP BY ALL)
    GROUP BY bundle
    HAVING 2 * sum(deviations) FILTER (like_id IS NOT NULL) > sum(deviations)
)

SELECT number, lot, bundle, cause, if(commonest IS NULL, home, coalesce(like_id, commonest)) AS problem_id
FROM merged
LEFT JOIN votes USING (bundle)
