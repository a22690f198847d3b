-- One row is a place with leaves: how many distinct ones, and the commonest.
SELECT
    place,
    count(*) AS distinct_values,
    max(devices) AS alike,
    arg_min(meaning, (-devices, meaning)) AS meaning
FROM (SELECT place, meaning, sum(devices)::INT AS devices FROM ballots GROUP BY place, meaning)
GROUP BY place
