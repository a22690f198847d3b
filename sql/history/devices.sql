-- One row is a device that this date or an earlier one knew: its presence, and its last sighting.
WITH named AS (
    SELECT doc_id, coalesce(presence, 'compared') AS presence, labels, own_rules, deviations, conforms
    FROM documents
    UNION ALL BY NAME
    SELECT doc_id, 'rejected' AS presence, arg_min(labels, (source, record)) AS labels
    FROM rejects
    ANTI JOIN documents USING (doc_id)
    WHERE doc_id IS NOT NULL
    GROUP BY doc_id
),

-- A device that is gone is in no view, and is kept in case it returns. An inventory gives each
-- device that it lists a document, so one that the date does not name has left the fleet.
paired AS (
    SELECT
        doc_id,
        tonight,
        earlier,
        coalesce(earlier.last_reported, earlier.last_seen) AS reported,
        $run_date - reported <= 30 AND earlier.presence <> 'gone' AND NOT $has_inventory AS is_expected,
        coalesce(tonight.presence, if(is_expected, 'absent', 'gone')) AS found,
        found IN ('compared', 'untargeted') AS is_seen,
        found = 'compared' AS is_compared,
        found = 'gone' AND $has_inventory AS has_left,
        coalesce(earlier.known_labels, earlier.labels, MAP {}) AS labels_so_far,
        if(
            map_keys(labels_so_far) = map_keys(tonight.labels),
            tonight.labels,
            map_concat(labels_so_far, coalesce(tonight.labels, MAP {}))
        ) AS latest_labels
    FROM named AS tonight
    FULL JOIN earlier_devices AS earlier USING (doc_id)
)

SELECT
    doc_id,
    found AS presence,
    is_seen AS seen,
    tonight.conforms,
    -- A silent document has only its target's labels, so the device keeps those that it last had.
    if(is_seen, tonight.labels, latest_labels) AS labels,
    latest_labels AS known_labels,
    if(found = 'silent', tonight.labels, NULL) AS silent_labels,
    if(is_seen, $run_date, reported) AS last_reported,
    earlier.presence IS NOT DISTINCT FROM 'gone' AS was_gone,
    -- From here on, a sighting is one on which the device was compared.
    earlier.last_seen AS seen_before,
    is_compared AND coalesce(
        earlier.rules_hash = $rules_hash
        AND earlier.seen_labels = tonight.labels
        AND NOT (earlier.own_rules OR tonight.own_rules),
        false
    ) AS has_same_rules,
    if(is_compared, $run_date, earlier.last_seen) AS last_seen,
    if(is_compared, tonight.labels, earlier.seen_labels) AS seen_labels,
    -- The drift of a device that has left is dropped, so on its return no cause can be told.
    CASE WHEN is_compared THEN $rules_hash WHEN NOT has_left THEN earlier.rules_hash END AS rules_hash,
    if(is_compared, tonight.own_rules, earlier.own_rules) AS own_rules,
    CASE WHEN is_compared THEN tonight.deviations WHEN has_left THEN 0 ELSE coalesce(earlier.deviations, 0) END
        AS deviations
FROM paired
