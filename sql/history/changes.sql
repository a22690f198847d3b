-- One row is a leaf that deviates or is waived, or that deviated until this date, and its change.
WITH carried AS NOT MATERIALIZED (
    SELECT * REPLACE (if(deviates, problem_id, NULL) AS problem_id)
    FROM earlier_drift
    WHERE $is_in_share
),

unseen AS (
    SELECT doc_id, presence, was_gone FROM devices WHERE presence <> 'compared'
),

-- A date from before 0.11 has no verdict where the peers had lost their majority.
unjudged AS (
    SELECT doc_id, path
    FROM carried
    JOIN (SELECT doc_id, path, agreed FROM peer_targets WHERE held_nothing) USING (doc_id, path)
    ANTI JOIN leaves USING (doc_id, path)
    WHERE deviates AND is_unasked(agreed, carried)
),

earlier AS (
    FROM carried ANTI JOIN unseen USING (doc_id) ANTI JOIN unjudged USING (doc_id, path)
    UNION ALL BY NAME
    FROM earlier_values WHERE $is_in_share
),

paired AS (
    SELECT doc_id, path, tonight, earlier
    FROM (FROM leaves ANTI JOIN unseen USING (doc_id) WHERE $is_in_share) AS tonight
    FULL JOIN earlier USING (doc_id, path)
    WHERE tonight.deviates OR tonight.waiver IS NOT NULL OR earlier.deviates
),

changes AS (
    SELECT
        paired.*,
        seen_before,
        was_gone,
        peer_targets.* EXCLUDE (doc_id, path),
        '***' IN [tonight.target_value, tonight.observed_value] AS is_secret,
        CASE
            WHEN tonight.deviates THEN if(earlier.deviates, 'persisting', 'new')
            WHEN earlier.deviates IS NOT TRUE THEN NULL
            WHEN tonight.status <> 'in_tolerance' OR accepted IS NOT NULL THEN 'excused'
            WHEN tonight.status IS NULL AND is_unasked(agreed, earlier) THEN 'unknown'
            WHEN has_same_rules THEN 'fixed'
            WHEN tonight.status IS NULL THEN 'unknown'
            WHEN target_of(tonight) = observed_of(tonight) AND NOT is_secret THEN 'fixed'
            -- `1h` and `60m` have no distance once a rule reads them, though nothing was repaired.
            WHEN tonight.delta IS NOT NULL AND earlier.delta IS NULL
                AND target_of(tonight) IS NOT DISTINCT FROM target_of(earlier)
                AND observed_of(tonight) IS NOT DISTINCT FROM observed_of(earlier) THEN 'excused'
            WHEN tonight.delta = 0 OR distance_of(tonight) <= earlier.allowed THEN 'fixed'
            WHEN tonight.expected = earlier.expected AND tonight.expected <> '***' THEN 'fixed'
            ELSE 'excused'
        END AS change,
        -- Where peers ask only that a path is there, no row says that it is.
        observed_of(tonight) IS DISTINCT FROM observed_of(earlier)
            OR (agreed IS NOT DISTINCT FROM 'present'
                AND (tonight.status IS NULL OR (earlier.status IS NULL AND target_change IS NULL))) AS has_device_changed,
        -- Any other path with no row was on neither side, unless it was left out, ignored or a container.
        CASE
            WHEN is_secret OR '***' IN [earlier.target_value, earlier.observed_value] THEN false
            WHEN is_reordered(tonight) OR is_reordered(earlier) THEN false
            WHEN tonight.status IS NULL
                THEN NOT $only_deviations AND coalesce(earlier.target_value, '') NOT IN ('{}', '[]')
            WHEN earlier.status IS NULL AND target_change = 'new' THEN false
            WHEN earlier.status IS NULL AND lacks_what_most_have(tonight) THEN true
            WHEN earlier.status IS NULL
                THEN has_same_rules
                AND seen_before IN $dates_with_every_leaf::DATE[]
                AND coalesce(tonight.target_value, '') NOT IN ('{}', '[]')
            ELSE true
        END AS are_values_known
    FROM paired
    JOIN devices USING (doc_id)
    LEFT JOIN peer_targets USING (doc_id, path)
),

-- A date says nothing of a device that it does not compare.
passed_over AS (
    SELECT carried.*, presence, was_gone FROM carried JOIN unseen USING (doc_id)
    UNION ALL
    SELECT carried.*, 'compared', was_gone FROM carried JOIN unjudged USING (doc_id, path) JOIN devices USING (doc_id)
)

SELECT
    unnest(struct_update(tonight, doc_id := doc_id, path := path)),
    unnest(if(
        tonight.expected IS NULL AND tonight.status <> 'in_tolerance', struct_pack(peers, agreeing, last_agreed), NULL
    )),
    if(change = 'excused', coalesce(tonight.waiver, accepted), NULL) AS accepted,
    change,
    CASE
        WHEN change IS NULL OR change NOT IN ('new', 'fixed') OR NOT are_values_known THEN NULL
        WHEN $has_peers AND has_device_changed THEN 'device'
        WHEN $has_peers AND lacks_what_most_have(tonight) <> lacks_what_most_have(earlier) THEN 'target'
        WHEN target_of(tonight) IS DISTINCT FROM target_of(earlier) THEN 'target'
        WHEN change = 'new' AND earlier.status IS NOT NULL AND NOT has_device_changed THEN 'rules'
        ELSE 'device'
    END AS cause,
    if(earlier.deviates, earlier.status, NULL) AS previous_status,
    earlier.severity AS previous_severity,
    earlier.target_value AS previous_target_value,
    earlier.observed_value AS previous_observed_value,
    if(change = 'new', $run_date, earlier.since) AS since,
    if(change = 'new', 1, earlier.runs + (change = 'persisting')::INT) AS runs,
    if(change = 'new', seen_before IS NULL, earlier.may_be_older) AS may_be_older,
    if(change = 'new', cause, earlier.opened_by) AS opened_by,
    if(tonight.deviates, size_of(tonight), NULL) AS size,
    earlier.size AS previous_size,
    change = 'persisting' AND are_values_known
        AND target_of(tonight) IS DISTINCT FROM target_of(earlier) AS has_target_moved,
    earlier.problem_id,
    if(was_gone, NULL, earlier.problem_id) AS previous_problem_id
FROM changes

UNION ALL BY NAME

-- Those rows go on as they were, unless their device has left the fleet.
SELECT
    * EXCLUDE (presence, was_gone, has_left)
        REPLACE (deviates AND NOT has_left AS deviates, if(has_left, NULL, waiver) AS waiver),
    if(deviates AND presence <> 'gone', 'unknown', NULL) AS change,
    if(deviates, status, NULL) AS previous_status,
    severity AS previous_severity,
    target_value AS previous_target_value,
    observed_value AS previous_observed_value,
    size AS previous_size,
    false AS has_target_moved,
    if(was_gone, NULL, problem_id) AS previous_problem_id
FROM (SELECT *, $has_inventory AND presence = 'gone' AS has_left FROM passed_over)

-- In this order the rows of a finding lie together, and can be grouped in little memory.
ORDER BY path
