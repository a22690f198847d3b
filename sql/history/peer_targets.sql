-- One row is a leaf that drifts tonight or did before, with what `peer_paths` says of its target.
-- Secret labels, and the numbers of secret elements, fall together. The least settled row counts then.
SELECT doc_id, wanted.path, agreed, peers, agreeing, last_agreed, target_change, accepted, held_nothing
FROM (
    SELECT doc_id, path FROM leaves WHERE deviates OR waiver IS NOT NULL
    UNION SELECT doc_id, path FROM earlier_drift
) AS wanted
JOIN (
    SELECT doc_id, [labels[name] FOR name IN $1::VARCHAR[]] AS group_key
    FROM documents
    WHERE presence = 'compared'
) AS members USING (doc_id)
JOIN (
    SELECT
        map_values(labels) AS group_key,
        unnumbered(path) AS path,
        arg_max(agreed, coalesce(list_position(['present', 'nothing'], agreed), 0)) AS agreed,
        if(count(*) = 1, min(devices) FILTER (held_since IS NULL), NULL) AS peers,
        if(count(*) = 1, min(agreeing), NULL) AS agreeing,
        min(last_agreed) FILTER (held_since IS NOT NULL) AS last_agreed,
        max(change) AS target_change,
        min(waiver) AS accepted,
        -- Releases before 0.11 held no target, and wrote no such date.
        count(peer_paths.last_agreed) = 0 AS held_nothing
    FROM peer_paths
    GROUP BY ALL
) AS targets ON (targets.group_key, targets.path) = (members.group_key, unnumbered(wanted.path))
