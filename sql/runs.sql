-- One row is a date: its documents, conforming share, leaves of each status, rejects and rules.
WITH miscounted AS (
    SELECT run_date, count(*) AS silent_conforming
    FROM _history.doubtful_documents
    WHERE presence = 'silent' AND conforms
    GROUP BY run_date
)

SELECT
    run_date,
    counts.documents AS documents,
    counts.conforming AS conforming,
    counts.conforming / counts.documents AS conforming_share,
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
    counts.documents - coalesce(counts.silent, 0) AS seen,
    (counts.conforming - coalesce(silent_conforming, 0)) / nullif(seen, 0) AS seen_conforming_share
FROM manifests
LEFT JOIN miscounted USING (run_date)
