-- One row is a shard, as `part`, and a path of one of its groups that the comparison has to know of.
-- Paths that few devices have may be countless, so they go unsaid: they are absent or, where most
-- means all, nothing.
SELECT shard AS part, *
FROM decided
JOIN groups_of_shards USING (group_id)
WHERE agreed <> if(needs_all, 'nothing', 'absent')
