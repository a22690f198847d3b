-- One row is a rollout and a device that meets its target, and had another on the date before, `$1`.
SELECT problem_id, doc_id
FROM (FROM targets JOIN rollouts USING (path, target_value) WHERE status = 'in_tolerance')
ANTI JOIN (FROM devices WHERE seen_before IS DISTINCT FROM $1) USING (doc_id)
ANTI JOIN (FROM earlier_targets JOIN rollouts USING (path, target_value)) USING (problem_id, doc_id)
