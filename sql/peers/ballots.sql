-- One row is a place, a leaf as it was written there, and how many devices of one batch have it.
SELECT place, type, value, meaning, number, value_votes.devices
FROM value_votes
JOIN (SELECT place, group_id, path FROM places) USING (group_id, path)
