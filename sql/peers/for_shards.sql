-- One row is a shard, and a path of one of its groups that the comparison has to know of.
-- Paths that few devices have may be countless, so they go unsaid: they are absent or, where most
-- means all, nothing. Each group has a row for its root, to show that it has voted.
SELECT shard, group_id, path, agreed, type, value, names, folded, is_secret, has_secret_name, needs_all
FROM decided
JOIN groups_of_shards USING (group_id)
WHERE agreed <> if(needs_all, 'nothing', 'absent')

UNION ALL BY NAME

SELECT shard, group_id, '' AS path, 'container' AS agreed, most = devices AS needs_all
FROM groups
JOIN groups_of_shards USING (group_id)

ORDER BY shard
