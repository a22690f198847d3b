-- One row is a group's path where a majority has numbers, but not the same number, and their lower median.
WITH wanted AS (
    SELECT place_id, (numbers + 1) // 2 AS middle
    FROM places JOIN modes USING (place_id)
    WHERE numbers >= quorum AND votes < quorum
),

-- Doubles sort nearly all numbers correctly.
rough_medians AS MATERIALIZED (
    SELECT place_id, min(number) AS number, min(running_total) - min(middle) AS above
    FROM (
        SELECT *, sum(devices) OVER (PARTITION BY place_id ORDER BY number)::INT AS running_total
        FROM (SELECT place_id, number, devices FROM ballots WHERE number IS NOT NULL)
        SEMI JOIN wanted USING (place_id)
    )
    JOIN wanted USING (place_id)
    WHERE running_total >= middle
    GROUP BY place_id
),

-- Numbers that round to the same double are ordered by their digits, from the greatest down.
ties AS (
    SELECT
        *,
        (strpos(meaning || '.', '.'), meaning) AS magnitude,
        sum(devices) OVER (
            PARTITION BY place_id
            ORDER BY if(number > 0, magnitude, NULL) DESC, magnitude
        ) AS from_the_top
    FROM ballots JOIN rough_medians USING (place_id, number)
)

SELECT place_id, min(number) AS median, arg_min(meaning, from_the_top) AS meaning
FROM ties
WHERE from_the_top > above
GROUP BY place_id
