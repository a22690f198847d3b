-- One row is one of `problem_facts` with its title. Text from devices and rules stands apart, as
-- `terms`, so that Markdown and the page can keep it text: '{0} lacks {1}.' and ['pump-7', '/mode'].
WITH pieces AS (
    SELECT
        *,
        if(devices > 0, devices, recovered) AS told,
        if(told = 1, 's', '') AS s,
        if(told = 1, ' has ', ' have ') AS has,
        lead.devices = told AND lead.status IS NOT NULL AS is_alike,
        _history.day(opened, run_date) AS day,
        _history.counted(path_count - 1, 'more path') AS more_paths,
        -- Long values are shown from a little before the first 40 characters in which they differ.
        CASE WHEN greatest(length(worst.target_value), length(worst.observed_value)) > 80 THEN greatest(
            40 * list_position([
                pair[1] IS DISTINCT FROM pair[2]
                FOR pair IN list_zip(
                    regexp_extract_all(worst.target_value, '(?s).{1,40}'),
                    regexp_extract_all(worst.observed_value, '(?s).{1,40}')
                )
            ], true) - 55,
            1
        ) ELSE 1 END AS start
    FROM (SELECT *, lead.worst AS worst FROM _history.problem_facts)
),

clauses AS (
    SELECT
        *,
        CASE
            WHEN told = 1 THEN '{0}'
            WHEN label IS NULL THEN _history.counted(told, 'device')
            ELSE concat(
                _history.counted(told, 'device'), ', ',
                if(with_label = told, 'all', floor(100 * with_label / told)::INT || '%'), ' with ',
                if(len(label_values) <= 6, '{2} {3},', 'one of ' || len(label_values) || ' values of {2},')
            )
        END AS who,
        _history.majority(worst, run_date, CASE
            WHEN told = 1 THEN 'its {}'
            WHEN is_alike AND lead.has_one_majority AND (lead.has_one_target OR worst.target_type IS NULL)
                THEN 'their {}'
            ELSE 'the {} of {0}'
        END, '{5}') AS of_peers,
        coalesce(' (' || CASE
            WHEN worst.expected IS NOT NULL THEN NULL
            WHEN worst.target_source <> 'peers'
                THEN 'set by {8}' || if(lead.has_one_source, '', ' and other layers')
            ELSE of_peers
        END || ')', '') AS origin,
        of_peers IS NOT NULL AS tells_target,
        CASE
            WHEN lead.status = 'missing_in_observed' THEN ' lack' || s || ' {1}'
            WHEN worst.target_type = 'array' AND worst.observed_type = 'array' AND worst.expected IS NULL
                THEN has || 'the elements of {1} in another order'
            WHEN worst.observed_value = '***' THEN has || if(
                lead.status = 'unexpected_in_observed', 'an unexpected', 'the wrong'
            ) || ' secret at {1}'
            WHEN told = 1 OR lead.has_one_value THEN has || '{4} at {1}' || CASE
                WHEN worst.expected IS NOT NULL OR tells_target THEN ''
                WHEN lead.status = 'unexpected_in_observed' THEN ', which is unexpected'
                WHEN told = 1 OR lead.has_one_target THEN ', not {5}'
                ELSE ''
            END
            WHEN lead.status = 'type_mismatch' THEN ' have another type at {1}'
            WHEN lead.status = 'unexpected_in_observed' THEN ' have an unexpected {1}'
            WHEN size IS NOT NULL OR worst.expected IS NOT NULL THEN ' are out of tolerance at {1}'
            WHEN tells_target THEN ' have other values at {1}'
            WHEN lead.has_one_target THEN ' have other values than {5} at {1}'
            ELSE ' are off their targets at {1}'
        END || if(worst.expected <> '***' AND worst.observed_type IS NOT NULL, ', expected {6}', '') AS what,
        if(path_count > 1, ' and ' || more_paths, '') AS and_more,
        concat(
            if(reopenings > 0, 'on and off ', ''), 'since ', day,
            if(first_sighting <= opened, ' or earlier', '')
        ) AS since,
        if(worst.allowed > 0, floor(least(abs(worst.delta) / worst.allowed, 1e300) * 10 + 1e-9) / 10, NULL)
            AS times,
        CASE WHEN worst.delta <> 0 AND isfinite(worst.delta) AND (path_count = 1 OR size >= 3) THEN concat(
            if(told = 1, ': ', '; the worst is {0}, '),
            if(
                abs(worst.delta) < 1.001 * worst.allowed,
                abs(worst.delta)::VARCHAR,
                _history.figure(abs(worst.delta))
            ),
            if(worst.unit IS NULL, '', ' {7}'),
            if(worst.delta > 0, ' over', ' under'),
            CASE
                WHEN times <= 1 THEN ', just over'
                ELSE ', ' || _history.figure(if(times < 10, times, floor(times))) || ' times'
            END || ' what is allowed'
        ) END AS how_far
    FROM pieces
),

worded AS (
    SELECT
        *,
        CASE
            WHEN is_rollout AND accepted IS NULL THEN concat(
                'The target of {1} moved', if(lead.has_one_target, ' to {5}', ''), origin, ' on ', day,
                if(path_count > 1, ', with ' || more_paths, ''), ': ',
                CASE
                    WHEN devices > 0 AND NOT lead.has_one_target
                        THEN _history.counted(devices, 'device') || has || 'yet to follow'
                    ELSE format('{:,} of ', followed) || _history.counted(reached, 'device') || CASE
                        WHEN devices > 0 OR followed = reached THEN if(reached = 1, ' has', ' have') || ' followed'
                        WHEN by_target > 0 THEN ' had followed when it moved again'
                        ELSE ' had followed when it ended'
                    END
                END
            )
            WHEN devices = 0 THEN concat(
                'The drift of ', who, ' at {1}', and_more, ', ', since, ', ',
                CASE if(accepted IS NULL, ended_by, 'waiver')
                    WHEN 'waiver' THEN 'was accepted: {9}'
                    WHEN 'device' THEN if(by_device = endings, 'was repaired', 'was mostly repaired')
                    WHEN 'target' THEN 'ended as the target moved to meet it'
                    WHEN 'rules' THEN 'was ended by the rules'
                    ELSE 'is closed; the cause is mixed or not known'
                END
            )
            WHEN NOT is_alike THEN concat(who, ' differ at {1}', origin, and_more, ', ', since, how_far)
            ELSE concat(
                who, what, origin, if(path_count > 1, ', and differ' || s || ' at ' || more_paths, ''),
                ', ', since, how_far
            )
        END || '.' AS wording,
        [
            worst.doc_id,
            lead.path,
            coalesce(label, ''),
            coalesce(array_to_string(label_values[:6], ', '), ''),
            _history.excerpt(worst.observed_type, worst.observed_value, start),
            _history.excerpt(if(is_rollout, NULL, worst.target_type), worst.target_value, start),
            coalesce(worst.expected, ''),
            coalesce(worst.unit, ''),
            coalesce(if(worst.target_source = 'target', '--target', worst.target_source), ''),
            coalesce(accepted, '')
        ] AS terms
    FROM clauses
)

SELECT
    run_date,
    problem_id,
    state,
    opened,
    reopenings,
    devices,
    joined,
    recovered,
    paths,
    ['minor', 'major', 'critical'][severity_rank] AS severity,
    urgency,
    if(cause = 'peers', 'target', cause) AS cause,
    ended_by,
    label,
    label_values,
    format(
        wording, terms[1], terms[2], terms[3], terms[4], terms[5], terms[6], terms[7], terms[8], terms[9],
        terms[10]
    ) AS title,
    missed,
    followed,
    severities,
    wording,
    terms
FROM worded
