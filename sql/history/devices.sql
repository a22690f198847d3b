-- One row is a device that this date or an earlier one knew: its presence, and its last sighting.
WITH named AS (
    SELECT doc_id, coalesce(presence, 'compared') AS presence, conforms, labels, own_rules, deviations
    FROM documents
    UNION ALL BY NAME
    SELECT DISTINCT doc_id, 'rejected' AS presence
    FROM rejects
    ANTI JOIN documents USING (doc_id)
    WHERE doc_id IS NOT NULL
),

-- A device that is gone is in no view, and is kept in case it returns.
paired AS (
    SELECT
        doc_id,
        tonight,
        earlier,
        coalesce(tonight.presence, if($run_date - last_seen <= 30, 'absent', 'gone')) AS found,
        found IN ('compared', 'untargeted') AS is_seen
    FROM named AS tonight
    FULL JOIN earlier_devices AS earlier USING (doc_id)
)

SELECT
    doc_id,
    found AS presence,
    is_seen AS seen,
    tonight.conforms,
    -- A silent document has only its target's labels, so the device keeps those that it last had.
    CASE
        WHEN is_seen THEN tonight.labels
        WHEN found = 'gone' THEN earlier.labels
        ELSE map_concat(coalesce(earlier.seen_labels, MAP {}), coalesce(tonight.labels, MAP {}))
    END AS labels,
    if(found = 'silent', tonight.labels, NULL) AS silent_labels,
    earlier.last_seen AS seen_before,
    is_seen AND coalesce(
        earlier.rules_hash = $rules_hash
        AND earlier.seen_labels = tonight.labels
        AND NOT (earlier.own_rules OR tonight.own_rules),
        false
    ) AS has_same_rules,
    if(is_seen, $run_date, earlier.last_seen) AS last_seen,
    if(is_seen, tonight.labels, earlier.seen_labels) AS seen_labels,
    if(is_seen, $rules_hash, earlier.rules_hash) AS rules_hash,
    if(is_seen, tonight.own_rules, earlier.own_rules) AS own_rules,
    if(is_seen, tonight.deviations, coalesce(earlier.deviations, 0)) AS deviations
FROM paired
