-- One row is a group's path that has leaves: the number of distinct values, and the commonest with its `votes`.
SELECT
    place_id,
    count(*) AS distinct_values,
    max(devices) AS votes,
    arg_min(meaning, (-devices, meaning)) AS meaning
FROM (SELECT place_id, meaning, sum(devices)::INT AS devices FROM ballots GROUP BY place_id, meaning)
GROUP BY place_id
