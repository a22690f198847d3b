-- One row is an unsettled deviation and its problem. A device that comes back is no gain to that,
-- unless with a reading: noise goes on spreading though it has been on every device.
SELECT number, coalesce(assigned.problem_id, new_problems.problem_id) AS problem_id, true AS is_gain
FROM assigned
LEFT JOIN new_problems USING (bundle)

UNION ALL

SELECT number, home, size IS NOT NULL
FROM unsettled
WHERE stays
