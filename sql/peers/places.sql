-- One row is a group that votes and one of its paths. `holders` counts the devices that have the path,
-- and `quorum` is how many devices make a majority.
SELECT
    row_number() OVER () AS place_id,
    *
FROM (
    SELECT
        group_id,
        path,
        sum(holders)::INT AS holders,
        sum(leaves)::INT AS leaves,
        sum(objects)::INT AS objects,
        sum(arrays)::INT AS arrays,
        sum(numbers)::INT AS numbers,
        bit_or(names) AS names,
        bit_or(folded) AS folded,
        bool_or(is_secret) AS is_secret,
        bool_or(has_secret_name) AS has_secret_name,
        min(floor) AS floor,
        min(ratio) AS ratio
    FROM path_votes
    GROUP BY group_id, path
)
JOIN (SELECT group_id, devices, quorum FROM groups) USING (group_id)
