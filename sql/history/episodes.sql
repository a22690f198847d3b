-- One row is an episode that closed in this date's month, so that a month's last date has them all.
-- In the order of the ids, one device is found without reading the others.
FROM earlier_episodes
WHERE closed >= date_trunc('month', $run_date)
UNION ALL BY NAME
SELECT doc_id, path, since, $run_date AS closed, runs, may_be_older, problem_id
FROM drift
WHERE previous_status IS NOT NULL AND deviates IS NOT TRUE
ORDER BY doc_id
