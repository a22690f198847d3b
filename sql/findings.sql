-- One row is a date and a group of like deviations, with the label that best explains the group.
-- A step that is used twice is NOT MATERIALIZED, or a filter on the date would not reach the files.
WITH devices AS NOT MATERIALIZED (
    SELECT run_date, doc_id, labels
    FROM _history.all_devices
    WHERE presence = 'compared'
),

drift AS NOT MATERIALIZED (
    SELECT *, abs(delta) / nullif(allowed, 0) AS allowance_used
    FROM _history.all_drift
    JOIN devices USING (run_date, doc_id)
    WHERE deviates AND change <> 'unknown'
),

-- Secrets all read the same, and are not known to be.
shared_values AS NOT MATERIALIZED (
    SELECT run_date, path, status, observed_value, observed_value AS shared
    FROM drift
    GROUP BY run_date, path, status, observed_value
    QUALIFY observed_value <> '***'
        AND count(*) >= least(10, sum(count(*)) OVER (PARTITION BY run_date, path, status))
),

members AS NOT MATERIALIZED (
    FROM drift
    LEFT JOIN shared_values USING (run_date, path, status, observed_value)
),

groups AS (
    SELECT
        run_date,
        path,
        status,
        shared,
        count(*) AS documents,
        count(*) FILTER (change = 'new') AS new_documents,
        max(_history.severity_rank(severity)) AS severity_rank,
        max(size) AS size,
        max(allowance_used) AS allowance_used,
        if(
            count(target_value) = count(*) AND min(target_value) = max(target_value),
            min(target_value),
            NULL
        ) AS target_value,
        arg_min(
            struct_pack(
                doc_id, target_type, target_value := members.target_value, observed_type,
                observed_value, delta, allowed, unit, expected
            ),
            (-coalesce(members.allowance_used, 0), -coalesce(abs(delta), 0), doc_id)
        ) AS worst
    FROM members
    GROUP BY run_date, path, status, shared
),

fleets AS (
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

-- A label's value is a candidate if a quarter of the group has it. It explains the group if its
-- holders are at least three times as likely to be in the group as other devices are, and chance
-- gives such evidence in under 1 of 1,000 groups, however many values there are to guess.
candidates AS (
    SELECT
        groups.*,
        fleet - documents AS other_documents,
        {label: label, value: value, inside: with_label, outside: holders - with_label} AS candidate,
        _history.evidence(with_label, holders, documents, fleet) AS evidence,
        with_label * (fleet - holders) >= 3 * (documents - with_label) * holders
            AND evidence > ln(1000 * guesses) AS explains
    FROM groups
    JOIN fleets ON fleets.run_date = groups.run_date
    LEFT JOIN (FROM labels_of_groups JOIN label_values USING (run_date, label, value)) AS found
        ON found.run_date = groups.run_date
        AND found.path = groups.path
        AND found.status = groups.status
        AND found.shared IS NOT DISTINCT FROM groups.shared
        AND 4 * with_label >= documents
),

explained AS (
    SELECT *, if(explains, candidate, NULL) AS explanation
    FROM candidates
    QUALIFY 1 = row_number() OVER (
        PARTITION BY run_date, path, status, shared ORDER BY explains DESC, evidence DESC, candidate
    )
),

-- The groups are ranked twice, by reach and by size. What is new counts double, and so does what
-- has a cause. A size counts from three times the allowance, which noise seldom reaches.
ranked AS (
    SELECT
        *,
        rank() OVER (
            PARTITION BY run_date
            ORDER BY (documents + new_documents) * if(explains, 2, 1) * if(shared IS NULL, 1, 2) DESC
        ) AS by_reach,
        rank() OVER (
            PARTITION BY run_date
            ORDER BY if(size >= 3, size, 0) * (1 + new_documents / documents) DESC
        ) AS by_size,
        if(size >= 3, least(by_reach, by_size), by_reach) AS best_rank
    FROM explained
),

placed AS (
    SELECT
        *,
        row_number() OVER (
            PARTITION BY run_date
            ORDER BY severity_rank DESC, best_rank, by_reach, path, status, shared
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
    ['minor', 'major', 'critical'][severity_rank] AS severity,
    allowance_used,
    explanation.label AS label,
    explanation.value AS value,
    explanation.inside AS with_label,
    explanation.outside AS others_with_label,
    other_documents,
    target_value,
    worst,
    -- Severity comes first, but no more than three groups stand before the widest and the largest.
    row_number() OVER (
        PARTITION BY run_date
        ORDER BY if(best_rank = 1 AND severity_rank > 1, least(place, 3.5), place), place
    ) AS urgency
FROM placed
