-- One row is a leaf that deviates, or did when its device was last seen, and what became of it.
WITH devices AS (
    SELECT
        sightings.*,
        coalesce(
            this_run.rules_hash = last_run.rules_hash
            AND sightings.labels = earlier.labels
            AND NOT (tonight.own_rules OR earlier.own_rules),
            false
        ) AS has_same_rules,
        this_run.only_deviations AS is_tonight_thinned,
        last_run.only_deviations AS is_earlier_thinned
    FROM sightings
    JOIN manifests AS this_run ON this_run.run_date = sightings.run_date
    LEFT JOIN manifests AS last_run ON last_run.run_date = last_seen
    LEFT JOIN documents AS tonight
        ON tonight.run_date = sightings.run_date AND tonight.doc_id = sightings.doc_id
    LEFT JOIN documents AS earlier
        ON earlier.run_date = last_seen AND earlier.doc_id = sightings.doc_id
    WHERE (seen AND tonight.deviations > 0) OR earlier.deviations > 0
),

places AS (
    SELECT devices.run_date, devices.doc_id, path
    FROM devices
    JOIN leaves ON leaves.run_date = devices.run_date AND leaves.doc_id = devices.doc_id
    WHERE deviates AND seen
    UNION
    SELECT devices.run_date, devices.doc_id, path
    FROM devices
    JOIN leaves ON leaves.run_date = last_seen AND leaves.doc_id = devices.doc_id
    WHERE deviates
),

-- Each place with its row of that date and of the earlier one. Either may be NULL.
both_rows AS (
    SELECT
        devices.*,
        places.path,
        if(seen AND tonight.path IS NOT NULL, tonight, NULL) AS tonight,
        if(earlier.path IS NOT NULL, earlier, NULL) AS earlier
    FROM places
    JOIN devices USING (run_date, doc_id)
    LEFT JOIN leaves AS tonight
        ON tonight.run_date = devices.run_date
        AND tonight.doc_id = devices.doc_id
        AND tonight.path = places.path
    LEFT JOIN leaves AS earlier
        ON earlier.run_date = last_seen
        AND earlier.doc_id = devices.doc_id
        AND earlier.path = places.path
),

-- Each value as text that is equal for equal values: 4.0 is 4, and "4" is not.
spelled AS (
    SELECT
        *,
        [
            side[1] || ':' || if(
                side[1] = 'number',
                regexp_replace(side[2], '\.0+$|(\.[0-9]*[1-9])0+$', '\1'),
                side[2]
            )
            FOR side IN [
                [tonight.target_type, tonight.target_value],
                [tonight.observed_type, tonight.observed_value],
                [earlier.target_type, earlier.target_value],
                [earlier.observed_type, earlier.observed_value]
            ]
        ] AS texts,
        texts[1] AS target_now,
        texts[2] AS observed_now,
        texts[3] AS target_before,
        texts[4] AS observed_before,
        len([text FOR text IN texts IF regexp_full_match(text, '[a-z]+:[*]{3}')]) > 0 AS is_secret,
        -- A number within its bounds has no delta.
        coalesce(
            tonight.delta,
            if(
                tonight.target_type = 'number' AND tonight.observed_type = 'number',
                try_cast(tonight.observed_value AS DECIMAL(37, 20))
                    - try_cast(tonight.target_value AS DECIMAL(37, 20)),
                NULL
            )::DOUBLE
        ) AS distance
    FROM both_rows
),

changes AS (
    SELECT
        *,
        CASE
            WHEN tonight.deviates AND earlier.deviates THEN 'persisting'
            WHEN tonight.deviates THEN 'new'
            WHEN presence <> 'compared' THEN 'unknown'
            WHEN tonight.status <> 'in_tolerance' THEN 'excused'
            WHEN has_same_rules THEN 'fixed'
            WHEN tonight IS NULL THEN 'unknown'
            WHEN target_now = observed_now AND tonight.target_value <> '***' THEN 'fixed'
            WHEN tonight.delta = 0 OR abs(distance) <= earlier.allowed THEN 'fixed'
            WHEN tonight.expected = earlier.expected AND tonight.expected <> '***' THEN 'fixed'
            ELSE 'excused'
        END AS change,
        -- A path with no row was on neither side, unless it was left out, ignored or a container.
        CASE
            WHEN tonight IS NULL
                THEN NOT is_tonight_thinned
                AND coalesce(earlier.target_value, '') NOT IN ('{}', '[]')
            WHEN earlier IS NULL
                THEN has_same_rules
                AND NOT is_earlier_thinned
                AND coalesce(tonight.target_value, '') NOT IN ('{}', '[]')
            ELSE true
        END AS are_values_known
    FROM spelled
)

SELECT
    run_date,
    doc_id,
    path,
    change,
    if(tonight.deviates, tonight.status, NULL) AS status,
    if(earlier.deviates, earlier.status, NULL) AS previous_status,
    previous_run_date,
    rules_changed,
    tonight.target_value AS target_value,
    tonight.observed_value AS observed_value,
    labels,
    coalesce(if(tonight.deviates, tonight.severity, earlier.severity), 'major') AS severity,
    CASE
        WHEN change NOT IN ('new', 'fixed') OR is_secret OR NOT are_values_known THEN NULL
        WHEN target_now IS DISTINCT FROM target_before THEN 'target'
        WHEN change = 'new' AND earlier IS NOT NULL
            AND observed_now IS NOT DISTINCT FROM observed_before THEN 'rules'
        ELSE 'device'
    END AS cause,
    last_seen,
    earlier.target_value AS previous_target_value,
    earlier.observed_value AS previous_observed_value
FROM changes
JOIN previous_runs USING (run_date)
