-- One row is a date and a problem that is open on it or closed on it: what one ticket is for.
SELECT * EXCLUDE (wording, terms)
FROM _history.problem_titles
