-- One row is a date: how its devices stand, its leaves of each status, its rejects and its rules.
SELECT
    run_date,
    run_id,
    totals.* EXCLUDE (run_date),
    totals.conforming / counts.documents AS conforming_share,
    counts.* EXCLUDE (records, conforming, seen, untargeted),
    rules_hash,
    only_deviations
FROM manifests
LEFT JOIN (
    SELECT run_date, conforming, drifting, judged, not_judged, seen, seen_conforming_share
    FROM _history.all_totals
) AS totals USING (run_date)
