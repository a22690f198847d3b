-- One row is a date and a problem, with its paths, and the one that tells most about it as `lead`.
WITH by_path AS (
    SELECT
        run_date,
        problem_id,
        path,
        is_open,
        count(*) AS devices,
        max(severity_rank) AS severity_rank,
        max(size) AS size,
        min(first_sighting) AS first_sighting,
        if(min(status) = max(status), min(status), NULL) AS status,
        count(target_value) = count(*) AND min(target_value) = max(target_value) AS has_one_target,
        count(observed_value) = count(*) AND min(observed_value) = max(observed_value) AS has_one_value,
        min(target_source) = max(target_source) AS has_one_source,
        (min(peers) = max(peers) AND min(agreeing) = max(agreeing) AND count(last_agreed) = 0)
            OR (min(last_agreed) = max(last_agreed) AND count(agreeing) = 0) AS has_one_majority,
        if(count(accepted) = count(*), min(accepted), NULL) AS accepted,
        arg_min(
            struct_pack(
                doc_id, target_type, target_value, observed_type, observed_value,
                delta, allowed, unit, expected, target_source, peers, agreeing, last_agreed
            ),
            (-coalesce(rows.size, 0), -coalesce(abs(delta), 0), doc_id)
        ) AS worst
    FROM _history.problem_deviations AS rows
    GROUP BY run_date, problem_id, path, is_open
    QUALIFY is_open = bool_or(is_open) OVER (PARTITION BY run_date, problem_id)
)

SELECT
    run_date,
    problem_id,
    list_sort(list(path)) AS paths,
    count(*) AS path_count,
    max(severity_rank) AS severity_rank,
    max(size) AS size,
    min(first_sighting) AS first_sighting,
    if(count(accepted) = count(*), min(accepted), NULL) AS accepted,
    arg_min(
        struct_pack(
            path, devices, status, has_one_target, has_one_value, has_one_source, has_one_majority, worst
        ),
        if(
            cause = 'target',
            (0, -devices, 0, path),
            (-by_path.severity_rank, -devices, -coalesce(by_path.size, 0), path)
        )
    ) AS lead
FROM by_path
JOIN _history.all_problems USING (run_date, problem_id)
GROUP BY run_date, problem_id
