-- One row is an unbroken deviation of one leaf: when it opened and closed, and in how many runs.
SELECT doc_id, path, since AS opened, closed, runs, may_be_older, problem_id
FROM _history.monthly_episodes
WHERE closed > ALL (SELECT run_date FROM _history.pruned_totals)

UNION ALL

SELECT doc_id, path, since, NULL, runs, may_be_older, problem_id
FROM _history.latest_drift
WHERE deviates
