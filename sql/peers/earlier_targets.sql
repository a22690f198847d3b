-- One row is a group that votes tonight and a path, with what the group's target `was` there.
-- An open deviation has its own copy of the target. The copy is used where `earlier_paths` has none:
-- if the group's label is secret, or if a release before 0.11 dropped a target that lost its majority.
WITH listed AS (
    SELECT group_id, path, struct_pack(agreed, type, value, held_since, last_agreed) AS was
    FROM earlier_paths JOIN groups USING (group_key)
),

of_deviations AS (
    SELECT
        group_id,
        path,
        arg_max({
            agreed: CASE
                WHEN target_value IS NOT NULL THEN 'value'
                WHEN target_type IS NOT NULL THEN 'container'
                WHEN observed_type IS NULL THEN 'present'
                ELSE 'absent'
            END,
            type: target_type,
            value: target_value,
            held_since: NULL::DATE,
            last_agreed: last_agreed
        }, (last_agreed, doc_id)) AS was
    FROM earlier_drift JOIN groups USING (group_key)
    WHERE deviates AND expected IS NULL
    GROUP BY group_id, path
)

SELECT
    group_id,
    path,
    CASE
        WHEN of_deviations.was IS NULL THEN listed.was
        WHEN listed.was.agreed IN ('nothing', 'present') AND listed.was.held_since IS NULL THEN of_deviations.was
        ELSE coalesce(listed.was, of_deviations.was)
    END AS was
FROM listed
FULL JOIN of_deviations USING (group_id, path)
JOIN groups USING (group_id)
WHERE listed.was IS NOT NULL OR of_deviations.was.agreed = 'absent' OR last_vote IS NULL
