-- One row is a leaf in tolerance that uses 80% or more of its allowance.
SELECT
    * EXCLUDE (deviates, expected, severity, waiver, waiver_place),
    abs(delta) / allowed AS allowance_used
FROM leaves
-- In doubles 0.8 * 0.1 is more than 0.08, so the threshold leaves room for rounding.
WHERE status = 'in_tolerance' AND allowed > 0 AND abs(delta) >= 0.8 * (1 - 1e-12) * allowed
