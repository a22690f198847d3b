-- One row is a group and its bundle. Two groups are in one if the devices in both are four fifths of
-- those in either.
WITH RECURSIVE rows AS MATERIALIZED (
    SELECT doc_id, is_move, group_id, devices
    FROM grouped
    JOIN (FROM groups WHERE devices > 1 AND NOT is_known_noise) USING (kind)
),

-- Comparing all groups would be quadratic. So each device names, for each of its groups, its widest
-- one that is at most a quarter wider, and a group is compared with those that a fifth of them name.
nominees AS (
    SELECT group_id, devices, leader
    FROM (
        SELECT group_id, devices, max(group_id) OVER (
            PARTITION BY doc_id, is_move
            ORDER BY devices RANGE BETWEEN CURRENT ROW AND devices // 4 FOLLOWING
        ) AS leader
        FROM rows
    )
    WHERE leader <> group_id
    GROUP BY ALL
    HAVING 5 * count(*) >= devices
),

leaders AS MATERIALIZED (
    SELECT group_id, max(leader) AS leader
    FROM (
        SELECT mine.group_id, leader
        FROM (FROM rows JOIN nominees USING (group_id, devices)) AS mine
        JOIN (FROM rows WHERE group_id IN (SELECT leader FROM nominees)) AS theirs
            ON theirs.doc_id = mine.doc_id AND theirs.group_id = leader
        GROUP BY mine.group_id, leader, mine.devices, theirs.devices
        HAVING 5 * count(*) >= 4 * (mine.devices + theirs.devices - count(*))
    )
    GROUP BY group_id
),

followed AS (
    FROM leaders
    UNION ALL
    SELECT followed.group_id, leaders.leader
    FROM followed
    JOIN leaders ON leaders.group_id = followed.leader
)

SELECT
    kind,
    like_id,
    is_known_noise,
    coalesce(leader, group_id) AS bundle,
    max(devices) OVER whole AS widest,
    sum(devices) OVER whole AS deviations,
    bool_and(is_mild) OVER whole AS is_mild
FROM groups
LEFT JOIN (SELECT group_id, max(leader) AS leader FROM followed GROUP BY group_id) USING (group_id)
WINDOW whole AS (PARTITION BY coalesce(leader, group_id))
