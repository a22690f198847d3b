-- One row is a median, and how many devices are within their path's tolerance of it.
-- Doubles decide nearly all values. Those that rounding could turn are settled in `Decimal`.
WITH distances AS (
    SELECT
        *,
        greatest(abs(number), abs(median)) AS larger,
        greatest(floor_as_double, ratio_as_double * larger) AS allowed,
        allowed - abs(number - median) AS margin
    FROM (SELECT place_id, meaning, number, devices FROM ballots WHERE number IS NOT NULL)
    JOIN (
        SELECT place_id, median, medians.meaning AS middle, floor, ratio,
            floor::DOUBLE AS floor_as_double, ratio::DOUBLE AS ratio_as_double
        FROM medians JOIN places USING (place_id)
    ) USING (place_id)
)

SELECT
    place_id,
    min(middle) AS meaning,
    sum(devices * CASE
        WHEN isfinite(margin) AND abs(margin) > max_rounding_error(larger + allowed) THEN margin > 0
        ELSE agree_exactly(floor, ratio, middle, meaning)
    END::INT)::INT AS votes
FROM distances
GROUP BY place_id
