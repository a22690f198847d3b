-- One row is a device and a path of `$wanted`, with what the device's group agreed on there.
SELECT doc_id, wanted.path, agreed, peers, agreeing
FROM $wanted AS wanted
JOIN (
    SELECT doc_id, [labels[name] FOR name IN $by::VARCHAR[]] AS peer_group
    FROM ($documents)
    WHERE presence = 'compared'
) AS members USING (doc_id)
JOIN ($agreed_paths) AS agreed_paths
    ON agreed_paths.peer_group = members.peer_group
    AND agreed_paths.path = unnumbered(wanted.path)
