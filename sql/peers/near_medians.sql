-- One row is a median, and how many devices are within their path's tolerance of it.
-- Doubles count nearly all, and the check of numbers settles those that rounding could turn.
WITH distances AS (
    SELECT
        *,
        greatest(abs(number), abs(median)) AS larger,
        greatest(floor_as_double, ratio_as_double * larger) AS allowed,
        allowed - abs(number - median) AS room
    FROM (SELECT place, meaning, number, devices FROM ballots WHERE number IS NOT NULL)
    JOIN (
        SELECT place, median, medians.meaning AS middle, floor, ratio,
            floor::DOUBLE AS floor_as_double, ratio::DOUBLE AS ratio_as_double
        FROM medians JOIN places USING (place)
    ) USING (place)
)

SELECT
    place,
    min(middle) AS meaning,
    sum(devices * CASE
        WHEN isfinite(room) AND abs(room) > 1e-14 * (larger + allowed) + 1e-300 THEN room > 0
        ELSE agree_exactly(floor, ratio, middle, meaning)
    END::INT)::INT AS alike
FROM distances
GROUP BY place
