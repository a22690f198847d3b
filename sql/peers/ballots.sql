-- One row is a group's path, a value as it was written there, and how many devices of one batch have it.
SELECT place_id, type, value, meaning, number, value_votes.devices
FROM value_votes
JOIN (SELECT place_id, group_id, path FROM places) USING (group_id, path)
