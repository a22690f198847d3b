-- One row is a date and a problem that is open on it or closed on it, with all but its title.
WITH counts AS (
    SELECT
        run_date,
        problem_id,
        count(*) FILTER (is_open) AS devices,
        count(*) FILTER (is_open AND NOT was_open) AS joined,
        count(*) FILTER (was_open AND NOT is_open) AS recovered,
        count(*) FILTER (is_open AND presence <> 'compared') AS missed,
        count(*) FILTER (NOT is_repaired) AS unrepaired,
        {
            critical: count(*) FILTER (severity_rank = 3),
            major: count(*) FILTER (severity_rank = 2),
            minor: count(*) FILTER (severity_rank = 1)
        } AS severities
    FROM _history.problem_devices
    JOIN (SELECT run_date, doc_id, presence FROM _history.all_devices) USING (run_date, doc_id)
    GROUP BY run_date, problem_id
),

followers AS (
    SELECT run_date, problem_id, count(*) AS followers FROM _history.all_followers GROUP BY ALL
),

facts AS (
    SELECT
        *,
        cause IS NOT DISTINCT FROM 'target' AS is_rollout,
        if(is_rollout, coalesce(followers.followers, 0), NULL) AS followed,
        followed + if(devices > 0, devices, unrepaired) AS reached,
        CASE
            WHEN endings = 0 THEN NULL
            WHEN 5 * by_device >= 4 * endings THEN 'device'
            WHEN 5 * by_target >= 4 * endings THEN 'target'
            WHEN 5 * by_rules >= 4 * endings THEN 'rules'
        END AS ended_by,
        -- A size counts from three times the allowance, which noise seldom reaches.
        if(size >= 3 AND NOT is_rollout AND devices > 0, size * (1 + joined / greatest(devices, 1)), 0) AS weighed_size,
        -- What is new counts double, and so does what has one label or one value. A rollout is meant.
        if(
            is_rollout,
            devices / 4,
            (devices + joined) * if(label IS NULL, 1, 2) * if(lead.has_one_value AND devices > 1, 2, 1)
        ) AS reach
    FROM _history.all_problems
    JOIN counts USING (run_date, problem_id)
    JOIN _history.problem_paths USING (run_date, problem_id)
    LEFT JOIN _history.problem_labels USING (run_date, problem_id)
    LEFT JOIN followers USING (run_date, problem_id)
),

-- Problems are ranked by reach and by size, and take the better rank.
ranked AS (
    SELECT
        *,
        least(
            row_number() OVER (PARTITION BY run_date ORDER BY reach DESC, recovered DESC, size DESC, problem_id),
            CASE WHEN weighed_size > 0 THEN
                row_number() OVER (PARTITION BY run_date ORDER BY weighed_size DESC, problem_id)
            END
        ) AS best_rank
    FROM facts
),

in_order AS (
    SELECT
        *,
        row_number() OVER (
            PARTITION BY run_date
            ORDER BY devices = 0, severity_rank DESC, best_rank, reach DESC, problem_id
        ) AS place
    FROM ranked
)

-- Severity comes first, but no more than three problems stand before the widest and the largest.
SELECT
    *,
    row_number() OVER (
        PARTITION BY run_date
        ORDER BY if(best_rank = 1 AND severity_rank > 1 AND devices > 0, least(place, 3.5), place), place
    ) AS urgency
FROM in_order
