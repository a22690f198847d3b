-- One row is a shard, as `partition`, and a path of one of its groups that the comparison needs.
-- Rare paths may be countless, so they are left out. The engine takes a path with no row as 'absent',
-- or as 'nothing' if the group `needs_all` its devices for a majority.
SELECT shard AS "partition", *
FROM decided
JOIN groups_of_shards USING (group_id)
WHERE agreed <> if(needs_all, 'nothing', 'absent')
