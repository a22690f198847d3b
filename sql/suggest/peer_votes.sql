-- One row is a family of paths in an array, such as /dimms/*/slot, and how the groups voted on it.
-- A position with no majority holds either names from other positions, or values unique to each device.
-- Names are limited in number, so a family with too many distinct values is_per_device.
WITH votes AS (
    SELECT
        family,
        count(*) AS positions,
        count(*) FILTER (agreed = 'present') AS without_majority,
        max(distinct_values) FILTER (agreed <> 'value') AS max_values,
        max_values > least(positions, greatest(max(devices) / 2, 2)) AS is_per_device,
        count(target_value) > count(DISTINCT target_value) AS has_repeats,
        bool_or(held_since IS NOT NULL) AS is_held
    FROM peer_paths JOIN folded USING (path)
    WHERE is_element AND devices > 0 AND (agreed <> 'absent' OR held_since IS NOT NULL)
    GROUP BY labels, family, regexp_extract(path, '(?s)^(.*)/[0-9]+(/|$)', 1)
)

SELECT
    family,
    bool_or(is_per_device IS TRUE) AS is_per_device,
    bool_or(without_majority >= 2) AS has_no_majority,
    bool_or(has_repeats) AS has_repeats,
    bool_or(is_held) AS is_held
FROM votes
GROUP BY family
