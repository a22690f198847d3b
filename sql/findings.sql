-- One row is a date and a group of like deviations, with the label that best explains the group.
-- A step that is used twice is NOT MATERIALIZED, or a filter on the date would not reach the files.
WITH devices AS NOT MATERIALIZED (
    SELECT run_date, labels
    FROM documents
    WHERE presence IS DISTINCT FROM 'silent'
),

drift AS (
    SELECT
        tonight.*,
        abs(tonight.delta) / nullif(tonight.allowed, 0) AS allowance_used,
        earlier.path IS NULL AS is_new,
        labels,
        count(*) OVER (PARTITION BY tonight.run_date, tonight.path, tonight.status) AS alike,
        count(*) OVER (
            PARTITION BY tonight.run_date, tonight.path, tonight.status, tonight.observed_value
        ) AS same
    FROM leaves AS tonight
    JOIN sightings ON sightings.run_date = tonight.run_date AND sightings.doc_id = tonight.doc_id
    LEFT JOIN (SELECT run_date, doc_id, path FROM leaves WHERE deviates) AS earlier
        ON earlier.run_date = last_seen
        AND earlier.doc_id = tonight.doc_id
        AND earlier.path = tonight.path
    WHERE tonight.deviates AND seen
),

-- Secrets all read the same, and are not known to be.
members AS (
    SELECT
        *,
        if((same >= 10 OR same = alike) AND observed_value <> '***', observed_value, NULL) AS shared
    FROM drift
),

groups AS NOT MATERIALIZED (
    SELECT
        run_date,
        path,
        status,
        shared,
        count(*) AS documents,
        count(*) FILTER (is_new) AS new_documents,
        max(list_position(['minor', 'major', 'critical'], coalesce(severity, 'major'))) AS gravity,
        max(allowance_used) AS allowance_used,
        if(
            count(target_value) = count(*) AND min(target_value) = max(target_value),
            min(target_value),
            NULL
        ) AS target_value,
        arg_min(
            {
                doc_id: doc_id,
                target_type: target_type,
                target_value: members.target_value,
                observed_type: observed_type,
                observed_value: observed_value,
                delta: delta,
                allowed: allowed,
                unit: unit,
                expected: expected
            },
            (-coalesce(members.allowance_used, 0), -coalesce(abs(delta), 0), doc_id)
        ) AS worst
    FROM members
    GROUP BY run_date, path, status, shared
),

fleets AS NOT MATERIALIZED (
    SELECT run_date, count(*) AS fleet
    FROM devices
    GROUP BY run_date
),

label_values AS (
    SELECT
        run_date,
        label,
        value,
        count(*) AS holders,
        count(*) OVER (PARTITION BY run_date, label)
            * count(DISTINCT label) OVER (PARTITION BY run_date) AS guesses
    FROM (
        SELECT run_date, unnest(map_keys(labels)) AS label, unnest(map_values(labels)) AS value
        FROM devices
    )
    GROUP BY run_date, label, value
),

labels_of_groups AS (
    SELECT run_date, path, status, shared, label, value, count(*) AS with_label
    FROM (
        SELECT *, unnest(map_keys(labels)) AS label, unnest(map_values(labels)) AS value
        FROM members
    )
    GROUP BY ALL
),

-- A label's value is a candidate if a quarter of the group has it, and its holders are at least
-- three times as likely to be in the group as other devices are.
candidates AS (
    SELECT
        found.*,
        guesses,
        holders - with_label AS others_with_label,
        -- The log-likelihood ratio of the two-by-two table of label against group. Each cell has
        -- its count, and those of its row and its column.
        list_sum([
            cell[1] * ln(greatest(cell[1], 1) * fleet::DOUBLE / greatest(cell[2] * cell[3], 1))
            FOR cell IN [
                [with_label, holders, documents],
                [holders - with_label, holders, fleet - documents],
                [documents - with_label, fleet - holders, documents],
                [fleet - holders - documents + with_label, fleet - holders, fleet - documents]
            ]
        ]) AS evidence
    FROM labels_of_groups AS found
    JOIN groups
        ON groups.run_date = found.run_date
        AND groups.path = found.path
        AND groups.status = found.status
        AND groups.shared IS NOT DISTINCT FROM found.shared
    JOIN label_values
        ON label_values.run_date = found.run_date
        AND label_values.label = found.label
        AND label_values.value = found.value
    JOIN fleets ON fleets.run_date = found.run_date
    WHERE 4 * with_label >= documents
        AND with_label * (fleet - holders) >= 3 * (documents - with_label) * holders
),

-- Chance gives such evidence in under 1 of 1,000 groups, however many values there are to guess.
explanations AS (
    SELECT *
    FROM candidates
    WHERE evidence > ln(1000 * guesses)
    QUALIFY 1 = row_number() OVER (
        PARTITION BY run_date, path, status, shared ORDER BY evidence DESC, label, value
    )
),

-- The groups are ranked twice, by reach and by size. What is new counts double, and so does what
-- has a cause. A size counts from three times the allowance, which noise seldom reaches.
ranked AS (
    SELECT
        groups.*,
        label,
        value,
        with_label,
        others_with_label,
        fleet - documents AS other_documents,
        rank() OVER (
            PARTITION BY groups.run_date
            ORDER BY (documents + new_documents)
                * if(label IS NULL, 1, 2)
                * if(groups.shared IS NULL, 1, 2) DESC
        ) AS by_reach,
        rank() OVER (
            PARTITION BY groups.run_date
            ORDER BY if(allowance_used >= 3, allowance_used, 0)
                * (1 + new_documents / documents) DESC
        ) AS by_size,
        if(allowance_used >= 3, least(by_reach, by_size), by_reach) AS best_rank
    FROM groups
    JOIN fleets ON fleets.run_date = groups.run_date
    LEFT JOIN explanations
        ON explanations.run_date = groups.run_date
        AND explanations.path = groups.path
        AND explanations.status = groups.status
        AND explanations.shared IS NOT DISTINCT FROM groups.shared
),

placed AS (
    SELECT
        *,
        row_number() OVER (
            PARTITION BY run_date ORDER BY gravity DESC, best_rank, by_reach, path, status, shared
        ) AS place
    FROM ranked
)

SELECT
    run_date,
    path,
    status,
    shared AS observed_value,
    documents,
    new_documents,
    ['minor', 'major', 'critical'][gravity] AS severity,
    allowance_used,
    label,
    value,
    with_label,
    others_with_label,
    other_documents,
    target_value,
    worst,
    -- Severity comes first, but no more than three groups stand before the widest and the largest.
    row_number() OVER (
        PARTITION BY run_date
        ORDER BY if(best_rank = 1 AND gravity > 1, least(place, 3.5), place), place
    ) AS urgency
FROM placed
