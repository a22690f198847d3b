-- One row is a place where most devices have numbers, though no one number, and the lower median.
WITH wanted AS (
    SELECT place, (numbers + 1) // 2 AS middle
    FROM places JOIN modes USING (place)
    WHERE numbers >= most AND alike < most
),

-- Doubles put nearly all numbers in their order.
roughly AS MATERIALIZED (
    SELECT place, min(number) AS number, min(so_far) - min(middle) AS above
    FROM (
        SELECT *, sum(devices) OVER (PARTITION BY place ORDER BY number)::INT AS so_far
        FROM (SELECT place, number, devices FROM ballots WHERE number IS NOT NULL)
        SEMI JOIN wanted USING (place)
    )
    JOIN wanted USING (place)
    WHERE so_far >= middle
    GROUP BY place
),

-- Those that round to one double are ordered by their digits, from the greatest down.
ties AS (
    SELECT
        *,
        (strpos(meaning || '.', '.'), meaning) AS magnitude,
        sum(devices) OVER (
            PARTITION BY place
            ORDER BY if(number > 0, magnitude, NULL) DESC, magnitude
        ) AS from_the_top
    FROM ballots JOIN roughly USING (place, number)
)

SELECT place, min(number) AS median, arg_min(meaning, from_the_top) AS meaning
FROM ties
WHERE from_the_top > above
GROUP BY place
