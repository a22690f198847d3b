-- One row is a group and a path where tonight's vote differs, as text, from what the target `was`.
-- Each date numbers the elements with secret names anew, so their paths cannot be matched across dates.
WITH secret_paths AS MATERIALIZED (
    SELECT DISTINCT group_id, unnumbered(numbered_path) AS path FROM voted WHERE numbered_path IS NOT NULL
),

by_path AS (
    FROM (
        FROM voted ANTI JOIN secret_paths AS secret
            ON (secret.group_id, secret.path) = (voted.group_id, unnumbered(coalesce(numbered_path, voted.path)))
    )
    FULL JOIN (
        FROM earlier_targets AS earlier ANTI JOIN secret_paths AS secret
            ON (secret.group_id, secret.path) = (earlier.group_id, unnumbered(earlier.path))
    ) USING (group_id, path)
),

-- Elements with secret names are matched by array. One that has lost its majority stays in the target
-- if over half of the devices have it.
by_array AS (
    SELECT voted.*, if(is_common OR was.agreed = 'nothing', was, struct_update(was, agreed := 'absent')) AS was
    FROM voted
    LEFT JOIN (
        SELECT
            group_id,
            unnumbered(path) AS path,
            arg_max(
                struct_update(was, value := '***'),
                (list_position(['absent', 'container', 'value', 'present', 'nothing'], was.agreed), path)
            ) AS was
        FROM earlier_targets
        WHERE contains(path, '/~#')
        GROUP BY ALL
    ) AS earlier ON (earlier.group_id, earlier.path) = (voted.group_id, unnumbered(numbered_path))
    WHERE numbered_path IS NOT NULL AND agreed IN ('present', 'nothing')
),

-- A container is listed only through its content. These are a leaf on some devices, and had no content before.
new_containers AS (
    SELECT group_id, path, true AS is_new
    FROM (FROM by_path WHERE was IS NULL AND has_content AND commonest IS NOT NULL AND agreed <> 'absent') AS mixed
    ANTI JOIN earlier_targets AS earlier
        ON earlier.group_id = mixed.group_id AND starts_with(earlier.path, mixed.path || '/')
),

-- Any other path that is not listed was absent.
paired AS (
    SELECT
        group_id,
        path,
        coalesce(agreed, 'absent') AS agreed,
        type,
        value,
        coalesce(was.agreed, if(last_vote IS NULL OR (has_content AND is_new IS NULL), NULL, 'absent')) AS earlier_agreed,
        CASE earlier_agreed
            WHEN 'container' THEN coalesce(was.type, container_type)
            WHEN 'value' THEN coalesce(was.type, likely_type(was.value, commonest.type))
        END AS earlier_type,
        if(earlier_agreed = 'value', was.value, NULL) AS earlier_value,
        was.held_since,
        coalesce(was.last_agreed, last_vote) AS last_agreed,
        names,
        folded
    FROM (FROM by_path UNION ALL BY NAME FROM by_array)
    JOIN groups USING (group_id)
    LEFT JOIN new_containers USING (group_id, path)
),

contested AS (
    FROM paired
    WHERE earlier_agreed IS NOT NULL
        AND (agreed, type, value) IS DISTINCT FROM (earlier_agreed, earlier_type, earlier_value)
),

-- The values that cannot become the target: open deviations and, while a target is held, waived values.
deviating AS (
    SELECT group_id, path, list(DISTINCT struct_pack(observed_type, observed_value)) AS deviating
    FROM earlier_drift
    JOIN groups USING (group_key)
    JOIN (SELECT group_id, path, held_since FROM contested) USING (group_id, path)
    WHERE deviates OR held_since IS NOT NULL
    GROUP BY group_id, path
),

-- The groups that have lost over half of their settings at once, which is taken for an outage.
-- The median of leaves cannot detect stubs when most of a group are stubs.
collapsed AS (
    SELECT group_id
    FROM (SELECT group_id, count(*) AS had FROM earlier_targets WHERE was.agreed IN ('value', 'present') GROUP BY ALL)
    LEFT JOIN (
        SELECT group_id, count(*) AS has FROM voted WHERE agreed <> 'absent' AND commonest IS NOT NULL GROUP BY ALL
    ) USING (group_id)
    WHERE had - coalesce(has, 0) >= greatest(had // 2 + 1, min_lost_settings())
)

SELECT *, group_id IN (FROM collapsed) AS has_collapsed
FROM contested LEFT JOIN deviating USING (group_id, path)
