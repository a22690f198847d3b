-- One row is a date: how its devices stand, its leaves of each status, its rejects and its rules.
SELECT
    run_date,
    counts.documents AS documents,
    conforming,
    conforming / counts.documents AS conforming_share,
    counts.in_tolerance AS in_tolerance,
    counts.out_of_tolerance AS out_of_tolerance,
    counts.missing_in_observed AS missing_in_observed,
    counts.unexpected_in_observed AS unexpected_in_observed,
    counts.type_mismatch AS type_mismatch,
    counts.deviations AS deviations,
    counts.rejects AS rejects,
    rules_hash,
    only_deviations,
    run_id,
    counts.silent AS silent,
    counts.waived AS waived,
    seen,
    seen_conforming_share,
    drifting,
    judged,
    not_judged
FROM manifests
LEFT JOIN (
    SELECT run_date, conforming, drifting, judged, not_judged, seen, seen_conforming_share
    FROM _history.all_totals
) USING (run_date)
